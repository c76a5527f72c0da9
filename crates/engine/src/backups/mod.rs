//! What a run needs of backups: opening one, copying it between nodes, and saving it on this machine.

mod shelf;
mod transfer;

pub(crate) use self::shelf::CannotWrite;
pub use self::shelf::Shelf;
pub use self::transfer::{backups_on, download, read_piece};
pub(crate) use self::transfer::{copy_backup, save_locally};
