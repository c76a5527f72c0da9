//! A file to import: its text, its format, and errors that do not quote it.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use kubestead_spec::yaml::{self, Kind, Node};
use kubestead_spec::{BadInput, Diagnostic, Problem, Problems};

use crate::Error;

pub const VAULT: &str = "$ANSIBLE_VAULT";

pub struct Source {
    pub path: PathBuf,
    pub file: String,
    pub text: String,
}

pub enum Format {
    Hcl,
    Ini,
    /// YAML, which includes JSON.
    Yaml,
}

pub fn scalar(text: &str, plain: bool, span: Range<usize>) -> Node {
    Node { span, kind: Kind::Scalar { text: text.into(), plain } }
}

pub fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    let cure = "name a readable .tfvars file, or the file of an inventory, such as hosts.ini";
    BadInput::new(format!("cannot read {}: {error}", path.display()), cure).into()
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let file = path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|open| open.take(yaml::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| unreadable(path, &error))?;
        let text =
            yaml::decode(&bytes).map_err(|(good, problem)| Problems::new(&file, &good, vec![problem]).unquoted())?;
        Ok(Self { path: path.into(), file, text })
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Detects the format from the file's extension, or else from its content, since an inventory is often named just
    /// `hosts`.
    pub fn format(&self) -> Format {
        let lines =
            || self.text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['#', ';']));
        let assigns =
            |line: &str| line.strip_prefix("k8s_cluster").is_some_and(|rest| rest.trim_start().starts_with('='));
        let opens_yaml = |word: &str| word == "---" || word.starts_with('{') || word.ends_with(':');
        match self.path.extension().and_then(|extension| extension.to_str()) {
            Some("tfvars") => Format::Hcl,
            Some("yaml" | "yml" | "json") => Format::Yaml,
            _ if lines().flat_map(str::split_whitespace).next().is_some_and(opens_yaml) => Format::Yaml,
            _ if lines().any(assigns) => Format::Hcl,
            _ => Format::Ini,
        }
    }

    /// Parses the file as one YAML document. Returns `None` if the file has only comments.
    pub fn yaml(&self) -> Result<Option<Node>, Error> {
        let mut documents = yaml::parse_foreign(&self.text).map_err(|problem| self.refuse(problem))?.into_iter();
        match (documents.next(), documents.next()) {
            (only, None) => Ok(only),
            (_, Some(second)) => Err(self
                .refuse(Diagnostic::new("a second YAML document starts here", "keep one in the file").at(second.span))),
        }
    }

    pub fn refuse(&self, problem: impl Into<Problem>) -> Error {
        let mut problem = problem.into();
        // Text that was copied from a web page may have no-break spaces, which look like ordinary spaces.
        if let Some(line) = self.text.lines().position(|line| line.contains('\u{a0}')) {
            problem.cure += &format!("; line {} has a no-break space", line + 1);
        }
        Problems::new(&self.file, &self.text, vec![problem]).unquoted().into()
    }
}
