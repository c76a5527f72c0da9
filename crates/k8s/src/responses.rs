//! What the API server sends around objects: lists, watch events and errors.

use serde::Deserialize;

/// One page of a list.
#[derive(Debug, Default, Deserialize)]
#[serde(default, bound = "T: crate::Readable")]
pub struct List<T> {
    pub metadata: ListMeta,
    pub items: Vec<T>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMeta {
    /// The token that asks for the next page. It is empty on the last page.
    #[serde(rename = "continue")]
    pub continue_token: String,
    pub resource_version: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, bound = "T: crate::Readable")]
pub struct WatchEvent<T> {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub object: T,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventKind {
    Added,
    Modified,
    Deleted,
    /// The event's object is a [`Status`].
    Error,
    /// A bookmark, whose object has only a `resourceVersion`, or an event of an unknown type.
    #[default]
    #[serde(other)]
    Other,
}

/// The body of an error response.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub code: Option<u64>,
    pub message: Option<String>,
    pub details: StatusDetails,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatusDetails {
    pub causes: Vec<StatusCause>,
}

/// One of the reasons why the server has refused a request.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatusCause {
    pub reason: String,
    /// The path of the field at fault. It is empty where the reason concerns no field.
    pub field: String,
    pub message: String,
}
