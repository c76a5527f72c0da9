//! Volumes.

use serde_json::{Value, json};

use super::actions::Job;
use super::project::{Outcome, Project, id, invalid, number, require, text, unmodelled, valid};

fn size(body: &Value) -> Outcome<u64> {
    let size = body["size"].as_f64().filter(|size| size.fract() == 0.0 && (10.0..=10_240.0).contains(size));
    size.map(|size| size as u64).ok_or_else(|| invalid("a volume has 10 to 10240 GB"))
}

impl Project {
    /// Starts attaching a volume to a server, and returns the action.
    pub fn attach_volume(&mut self, volume: &Value, server: &Value) -> Outcome {
        require(volume["server"].is_null(), 422, "volume_already_attached", "the volume is attached already")?;
        valid(volume["location"] == server["location"], "the volume and the server are in different locations")?;
        let job = Job::new("attach_volume", "volumes", volume, json!({"server": server["id"]}));
        Ok(self.begin(job.with_server(Some(id(server)))))
    }

    fn idle_server(&self, id: &Value) -> Outcome {
        let server = self.get("servers", id)?;
        self.require_idle("servers", &server).map(|()| server)
    }

    pub fn create_volume(&mut self, body: &Value) -> Outcome {
        if body["automount"] == true {
            return Err(unmodelled("automount"));
        }
        valid(body["server"].is_null() != body["location"].is_null(), "give either a server or a location")?;
        valid(matches!(text(&body["format"]), "" | "ext4" | "xfs"), "the format is ext4 or xfs")?;
        let server = (!body["server"].is_null()).then(|| self.idle_server(&body["server"])).transpose()?;
        let location = self.named("locations", server.as_ref().map_or(&body["location"], |it| &it["location"]))?;
        let fields = json!({
            "size": size(body)?, "location": location["id"], "format": body["format"], "server": null,
            "status": "creating", "protection": {"delete": false},
        });
        let volume = self.create("volumes", body, fields)?;
        let device = format!("/dev/disk/by-id/scsi-0HC_Volume_{}", id(&volume));
        self.patch("volumes", id(&volume), &json!({"linux_device": device}));
        let job = Job::new("create_volume", "volumes", &volume, json!({"status": "available"}));
        let action = self.begin(job.or_else(Value::Null));
        let next = server.iter().map(|server| self.attach_volume(&volume, server)).collect::<Outcome<Vec<_>>>()?;
        Ok(json!({"volume": self.shown("volumes", &volume["id"]), "action": action, "next_actions": next}))
    }

    pub fn volume_action(&mut self, volume: &Value, verb: &str, body: &Value) -> Outcome {
        let (command, changes) = match verb {
            "attach" if body["automount"] == true => return Err(unmodelled("automount")),
            "attach" => return Ok(json!({"action": self.attach_volume(volume, &self.idle_server(&body["server"])?)?})),
            "detach" => {
                require(volume["server"].is_u64(), 422, "service_error", "the volume is not attached")?;
                ("detach_volume", json!({"server": null}))
            }
            "resize" => {
                valid(size(body)? > number(&volume["size"]), "a volume can only grow")?;
                ("resize_volume", json!({"size": size(body)?}))
            }
            _ => return Err(unmodelled("this action")),
        };
        if volume["server"].is_u64() {
            self.idle_server(&volume["server"])?;
        }
        let job = Job::new(command, "volumes", volume, changes).with_server(volume["server"].as_u64());
        Ok(json!({"action": self.begin(job)}))
    }
}
