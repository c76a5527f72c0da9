//! Reads all YAML input. Bytes are decoded into text, parsed into a tree that remembers where each value stands and how
//! it was typed, and then deserialized into Rust types.

mod de;
mod text;
mod tree;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use de::TEXT_OR_LIST;
pub use de::{nearest, typed};
pub use text::decode;
pub use tree::{Kind, Node, parse, parse_all, parse_foreign, parse_generated};

use crate::Problems;

pub const MAX_FILE_BYTES: usize = 4 << 20;
pub const MAX_DEPTH: usize = 64;
/// This limits the size of a document once its aliases are expanded: the bytes of its text, plus 16 for each value.
pub const MAX_EXPANDED_BYTES: usize = 16 << 20;

/// A decoded and parsed file.
#[derive(Debug)]
pub struct Document {
    file: String,
    text: String,
    pub root: Node,
}

impl Document {
    pub fn read(file: &str, bytes: &[u8]) -> Result<Self, Problems> {
        let text = decode(bytes).map_err(|(good, problem)| Problems::new(file, &good, vec![problem]))?;
        match parse(&text) {
            Ok(root) => Ok(Self { file: file.to_owned(), text, root }),
            Err(mut problem) => {
                // Text that was copied from a web page may have no-break spaces, which look like ordinary spaces.
                if let Some(at) = text.find('\u{a0}') {
                    problem.cure += &format!(
                        "; line {} has a no-break space where a plain one may belong",
                        text[..at].split('\n').count()
                    );
                }
                Err(Problems::new(file, &text, vec![problem]))
            }
        }
    }

    pub fn typed<T: DeserializeOwned>(&self) -> Result<T, Problems> {
        typed(&self.root).map_err(|problem| self.problems(vec![problem]))
    }

    pub fn problems(&self, list: Vec<crate::Problem>) -> Problems {
        Problems::new(&self.file, &self.text, list)
    }
}

/// Writes YAML that older readers, which take `yes` for a boolean, read the same way.
pub fn to_string(value: &impl Serialize) -> String {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, options).expect("our types have text keys and serialise to memory")
}
