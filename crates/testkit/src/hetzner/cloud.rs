//! The state that the stand-in's threads share, and the timing of actions.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::hosts::Hosts;
use super::http::Budget;
use super::project::{Project, Refusal};
use super::routes::{Context, Request};
use super::{Call, Fault, openapi};
use crate::machines::lock;
use crate::unique;

/// How long a server with no host takes to go off after `shutdown` has succeeded.
const HALT: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Client,
    Other,
}

pub struct Settings {
    pub page_size: usize,
    pub action_time: Duration,
    stopping: bool,
}

type Interceptor = Box<dyn FnMut(&Call) -> Fault + Send>;

pub struct Cloud {
    pub token: String,
    pub hosts: Option<Hosts>,
    pub settings: Mutex<Settings>,
    /// This is notified when the settings change.
    pub changed: Condvar,
    pub budget: Mutex<Budget>,
    pub calls: Mutex<Vec<Call>>,
    pub interceptor: Mutex<Interceptor>,
    pub violations: Mutex<Vec<String>>,
    project: Mutex<Project>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Cloud {
    pub fn new(hosts: Option<Hosts>) -> Self {
        let settings = Settings { page_size: usize::MAX, action_time: Duration::from_millis(30), stopping: false };
        Self {
            token: format!("{:x<64}", unique("standInToken")),
            hosts,
            settings: Mutex::new(settings),
            changed: Condvar::new(),
            budget: Mutex::default(),
            calls: Mutex::default(),
            interceptor: Mutex::new(Box::new(|_| Fault::None)),
            violations: Mutex::default(),
            project: Mutex::new(Project::new()),
            threads: Mutex::default(),
        }
    }

    pub fn project(&self) -> MutexGuard<'_, Project> {
        lock(&self.project)
    }

    pub fn violated(&self, request: &Request, problems: impl IntoIterator<Item = String>) {
        lock(&self.violations).extend(problems.into_iter().map(|problem| format!("{request}: {problem}")));
    }

    /// Runs `work` and returns whether it succeeded. A panic is recorded as a violation, because a panic on another
    /// thread would not fail the test by itself.
    fn succeeds(&self, work: impl FnOnce()) -> bool {
        let Err(panic) = catch_unwind(AssertUnwindSafe(work)) else { return true };
        let words = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        lock(&self.violations).push(format!("a thread panicked: {}", words.unwrap_or_default()));
        false
    }

    pub fn spawn(self: &Arc<Self>, work: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let cloud = self.clone();
        let mut threads = lock(&self.threads);
        threads.retain(|thread| !thread.is_finished());
        threads.push(std::thread::spawn(move || _ = cloud.succeeds(|| work(&cloud))));
    }

    /// Sleeps for the time that `length` reads from the settings. Returns false if the stand-in is being dropped.
    pub fn pause(&self, length: impl Fn(&Settings) -> Duration) -> bool {
        let started = Instant::now();
        let mut settings = lock(&self.settings);
        while !settings.stopping {
            let Some(left) = length(&settings).checked_sub(started.elapsed()) else { return true };
            settings = self.changed.wait_timeout(settings, left).unwrap().0;
        }
        false
    }

    pub fn is_stopping(&self) -> bool {
        lock(&self.settings).stopping
    }

    /// Ends every thread, so that the test's own thread removes the hosts before the test ends.
    pub fn stop(&self, wake: impl FnOnce()) {
        lock(&self.settings).stopping = true;
        self.changed.notify_all();
        wake();
        self.succeeds(|| self.hosts.iter().for_each(|hosts| hosts.cut_shutdowns_short(self)));
        while let Some(thread) = { lock(&self.threads).pop() } {
            let _ = thread.join();
        }
    }

    pub fn answer(self: &Arc<Self>, request: &Request, caller: Caller) -> (u16, Value) {
        // The host is reserved first, because the reply needs its address and making its disk must not block other
        // requests.
        let host = self.hosts.as_ref().filter(|_| request.method == "POST" && request.path == ["servers"]);
        let host = host.map(Hosts::reserve);
        let page_size = if caller == Caller::Client { lock(&self.settings).page_size } else { usize::MAX };
        let outcome = self.project().handle(request, &Context { caller, page_size, host: host.clone() });
        let (status, reply) = match outcome {
            Ok((status, reply, actions)) => {
                if actions.is_empty() && request.method != "GET" {
                    self.converge();
                } else if caller == Caller::Other {
                    self.carry_out(&actions, caller);
                } else if !actions.is_empty() {
                    self.spawn(move |cloud| cloud.carry_out(&actions, caller));
                }
                (status, reply)
            }
            Err(refusal) => {
                self.hosts.iter().zip(host).for_each(|(hosts, (name, _))| hosts.machines.delete(&name));
                self.violated(request, (refusal.code == Refusal::UNMODELLED).then(|| refusal.message.clone()));
                refusal.reply()
            }
        };
        self.violated(request, openapi::check_reply(request, status, &reply));
        (status, reply)
    }

    fn converge(self: &Arc<Self>) -> bool {
        self.succeeds(|| self.hosts.iter().for_each(|hosts| hosts.converge(self)))
    }

    /// Runs actions one after another. An action finishes only when the hosts show its effect.
    fn carry_out(self: &Arc<Self>, actions: &[u64], caller: Caller) {
        self.converge();
        for &action in actions {
            if caller == Caller::Client && !self.pause(|settings| settings.action_time) {
                return;
            }
            let took_effect = self.project().take_effect(action);
            let succeeded = self.converge() && took_effect;
            let halting = self.project().finish(action, succeeded);
            if let Some(server) = halting {
                match &self.hosts {
                    Some(hosts) => hosts.machines.shut_down(server["_machine"].as_str().unwrap()),
                    None => _ = caller == Caller::Client && self.pause(|_| HALT),
                }
                self.project().halted(&server);
                self.converge();
            }
        }
    }
}
