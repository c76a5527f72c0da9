//! The commands that take, list and verify backups.

mod create;
mod find;
mod verify;

pub use self::create::{back_up_for_recipients, create_backup};
pub use self::find::{Listed, list_backups, open_backup, saved_backup};
pub use self::verify::{Verified, verify_backup};
