//! Models Hetzner's actions. A request is validated at once, and takes effect when its action ends.

use std::sync::Arc;

use serde_json::{Value, json};

use super::project::{Outcome, Project, id, now, require, singular, text};

#[derive(Clone)]
pub struct Job {
    command: String,
    kind: String,
    subject: u64,
    /// This patch is applied to the resource if the action succeeds, and `on_failure` if it fails.
    on_success: Value,
    on_failure: Value,
    /// The ID of a server that the action locks as well.
    server: Option<u64>,
    doomed: bool,
}

impl Job {
    pub fn new(command: &str, kind: &str, subject: &Value, on_success: Value) -> Self {
        let command = command.into();
        let kind = kind.into();
        let subject = id(subject);
        Self { command, kind, subject, on_success, on_failure: json!({}), server: None, doomed: false }
    }

    pub fn or_else(self, on_failure: Value) -> Self {
        Self { on_failure, ..self }
    }

    pub fn with_server(self, server: Option<u64>) -> Self {
        Self { server, ..self }
    }
}

impl Project {
    /// Starts an action, and returns it as the API shows it.
    pub fn begin(&mut self, job: Job) -> Value {
        let subject = match job.kind.as_str() {
            "rrsets" => json!({"id": self.find("rrsets", &job.subject.into()).unwrap()["zone"], "type": "zone"}),
            kind => json!({"id": job.subject, "type": singular(kind)}),
        };
        let resources: Vec<_> =
            [subject].into_iter().chain(job.server.map(|id| json!({"id": id, "type": "server"}))).collect();
        let action = json!({
            "id": self.next_id(), "command": job.command, "status": "running", "progress": 0,
            "started": now(), "finished": null, "error": null, "resources": resources,
        });
        self.jobs.insert(id(&action), Arc::new(job));
        self.put("actions", action.clone());
        action
    }

    /// Starts one action, and returns the reply to the request that asked for it.
    pub fn act(&mut self, command: &str, kind: &str, subject: &Value, changes: Value) -> Outcome {
        Ok(json!({"action": self.begin(Job::new(command, kind, subject, changes))}))
    }

    pub fn doom_if_asked(&mut self, action: u64) {
        let job = Arc::make_mut(self.jobs.get_mut(&action).unwrap());
        if let Some(index) = self.doomed.iter().position(|command| *command == job.command) {
            self.doomed.remove(index);
            job.doomed = true;
        }
    }

    pub fn is_busy(&self, resource: &Value) -> bool {
        self.jobs.values().any(|job| job.subject == id(resource) || job.server == Some(id(resource)))
    }

    pub fn require_idle(&self, kind: &str, resource: &Value) -> Outcome<()> {
        let (status, code) = if matches!(kind, "networks" | "firewalls") { (409, "conflict") } else { (423, "locked") };
        require(!self.is_busy(resource), status, code, &format!("an action is running on the {}", singular(kind)))
    }

    /// Returns the project as it will be once every running action has succeeded.
    pub fn future(&self) -> Self {
        let mut future = self.clone();
        self.jobs.values().for_each(|job| future.patch(&job.kind, job.subject, &job.on_success));
        future
    }

    /// Applies an action's patch, and returns whether the action succeeds. It fails if a test has asked for that, or if
    /// an earlier action has removed the resource.
    pub fn take_effect(&mut self, action: u64) -> bool {
        let job = Arc::make_mut(self.jobs.get_mut(&action).unwrap());
        // The patch is taken out of the job, so that `future` does not apply it a second time.
        let on_success = std::mem::replace(&mut job.on_success, json!({}));
        let job = job.clone();
        let succeeds = !job.doomed && self.find(&job.kind, &job.subject.into()).is_some();
        self.patch(&job.kind, job.subject, if succeeds { &on_success } else { &job.on_failure });
        self.tidy();
        succeeds
    }

    /// Marks an action as finished. Returns the action's server if that server must now shut down.
    pub fn finish(&mut self, action: u64, succeeded: bool) -> Option<Value> {
        let job = self.jobs.remove(&action).unwrap();
        let error = (!succeeded).then(|| json!({"code": "action_failed", "message": "Action failed"}));
        let status = if succeeded { "success" } else { "error" };
        self.patch("actions", action, &json!({"status": status, "progress": 100, "finished": now(), "error": error}));
        let server =
            self.find("servers", &job.subject.into()).filter(|_| succeeded && job.command == "shutdown_server");
        server.filter(|server| text(&server["status"]) == "running").cloned()
    }
}
