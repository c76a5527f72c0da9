//! Runs programs and collects their output.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use serde_json::Value;

use std::time::Duration;

use crate::WAIT_TIMEOUT;

#[derive(Debug)]
pub struct Output {
    pub command: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command, input: &[u8]) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("it starts");
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Output {
        command: format!("{:?}", command.get_args().collect::<Vec<_>>()),
        code: output.status.code(),
        stdout,
        stderr,
    }
}

/// Runs a script on this machine.
pub fn shell(script: &str) -> Output {
    run(Command::new("sh").args(["-ec", script]), &[])
}

impl Output {
    pub fn result(self) -> Result<String, String> {
        match self.code {
            Some(0) => Ok(self.stdout),
            code => Err(format!("{} ended with {code:?}\n{}{}", self.command, self.stdout, self.stderr)),
        }
    }

    /// Asserts that the command has succeeded, and returns its trimmed standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        match self.result() {
            Ok(stdout) => stdout.trim().to_owned(),
            Err(failure) => panic!("{failure}"),
        }
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).expect("the output is JSON")
    }

    /// Asserts that the exit status is `code`, and that standard error contains each of `words`.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) -> Self {
        let fits = self.code == Some(code) && words.iter().all(|word| self.stderr.contains(word));
        assert!(
            fits,
            "{} should end with {code} and say {words:?}, not {:?}:\n{}{}",
            self.command, self.code, self.stdout, self.stderr
        );
        self
    }
}

/// A running program whose output a test can wait for, line by line. Dropping this kills the program.
pub struct Background {
    child: Child,
    lines: Receiver<String>,
    pub seen: Vec<String>,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = channel();
        let streams: [Box<dyn Read + Send>; 2] =
            [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
        for (stream, sender) in streams.into_iter().zip([sender.clone(), sender]) {
            std::thread::spawn(move || {
                BufReader::new(stream).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
            });
        }
        Self { child, lines, seen: Vec::new() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn await_line(&mut self, words: &str) -> String {
        self.await_any(&[words])
    }

    #[track_caller]
    pub fn await_any(&mut self, choices: &[&str]) -> String {
        let line = self.until(WAIT_TIMEOUT, |line| choices.iter().any(|words| line.contains(words)));
        line.unwrap_or_else(|| panic!("no line said {choices:?}:\n{}", self.seen.join("\n")))
    }

    /// Waits for a line that `is_it` accepts. Returns `None` if the program ends first, or prints nothing for
    /// `silence`.
    pub fn until(&mut self, silence: Duration, is_it: impl Fn(&str) -> bool) -> Option<String> {
        loop {
            let line = self.seen.push_mut(self.lines.recv_timeout(silence).ok()?);
            if is_it(line) {
                return Some(line.clone());
            }
        }
    }

    pub fn suspend(&self) {
        shell(&format!("kill -STOP {}", self.id())).ok();
    }

    pub fn resume(&self) {
        shell(&format!("kill -CONT {}", self.id())).ok();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Waits for the program to end, and returns its exit status and all its output.
    pub fn finish(mut self) -> (Option<i32>, String) {
        let code = self.child.wait().unwrap().code();
        self.seen.extend(self.lines.iter());
        (code, self.seen.join("\n"))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
