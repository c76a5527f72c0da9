//! Reads the events of one watch request.

use anyhow::{Result, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use kubestead_k8s::{EventKind, Readable, Status, WatchEvent, read};
use serde_json::{Value, json};

use crate::{Client, MAX_BODY, Refused, plainly};

/// A stream of the changes to a collection. It begins with an `ADDED` event for each object that already exists.
pub struct Watch {
    body: Incoming,
    buffer: Vec<u8>,
    /// Keeps the connection open, because it closes when its last client is dropped.
    _client: Client,
}

/// Parses one line of a watch. An event by which the server reports an error becomes that error.
fn parse_event<T: Readable>(line: &[u8]) -> Result<WatchEvent<T>> {
    let event: Value = serde_json::from_slice(line)?;
    let WatchEvent { kind, object: status } = read::<WatchEvent<Status>>(&event);
    if kind == EventKind::Error {
        let code = status.code.and_then(|code| code.try_into().ok()).unwrap_or(500);
        let message = format!("the watch failed: {}", json!(status.message));
        return Err(Refused { code, message, causes: Vec::new() }.into());
    }
    Ok(read(&event))
}

impl Watch {
    pub(crate) fn new(body: Incoming, client: Client) -> Self {
        Self { body, buffer: Vec::new(), _client: client }
    }

    /// Returns the next event, or `None` once the server has ended the watch. Cancelling the call loses no event.
    pub async fn next_as<T: Readable>(&mut self) -> Result<Option<WatchEvent<T>>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|byte| *byte == b'\n') {
                return parse_event(self.buffer.drain(..=end).as_slice()).map(Some);
            }
            ensure!(self.buffer.len() < MAX_BODY, "an event is too large");
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            self.buffer.extend(frame.map_err(plainly)?.into_data().unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::refusal;

    #[test]
    fn an_error_event_ends_the_watch_with_its_code() {
        let line = br#"{"type": "ERROR", "object": {"kind": "Status", "message": "too old", "code": 410}}"#;
        let error = parse_event::<Value>(line).unwrap_err();
        assert_eq!(refusal(&error), Some(410));
        assert_eq!(error.to_string(), r#"the watch failed: "too old""#);
    }

    #[test]
    fn an_object_with_the_fields_of_an_error_is_no_error() {
        let line = br#"{"type": "ADDED", "object": {"message": ["odd"], "code": 410}}"#;
        assert_eq!(parse_event::<Value>(line).unwrap().kind, EventKind::Added);
    }
}
