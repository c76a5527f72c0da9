//! The command `kubestead render`, which turns a `NodeSpec` into plain files and units.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use kubestead_spec::BadInput;
use kubestead_spec::node::File;
use kubestead_spec::yaml::{self, Document};
use kubestead_sys::files;
use serde_json::json;

use crate::arguments::{Format, Global, Render};
use crate::output;

fn read_facts(path: &Path) -> Result<kubestead_spec::facts::Facts> {
    let unreadable = |error| {
        BadInput::new(
            format!("cannot read {}: {error}", path.display()),
            "name a file with the `facts` that `render -o json` prints",
        )
    };
    let bytes = files::read_up_to(path, yaml::MAX_FILE_BYTES).map_err(unreadable)?;
    Ok(Document::read(&path.display().to_string(), &bytes)?.typed()?)
}

pub fn run(global: &Global, Render { spec, to, facts }: Render) -> Result<ExitCode> {
    let facts = facts.as_deref().map_or_else(|| Ok(kubestead_node::host_facts()), read_facts)?;
    let rendered = kubestead_render::render_written(&kubestead_node::read_spec(&spec)?, &facts)?;
    let is_private = |file: &File| matches!(file, File::Secret(_));
    if let Some(folder) = &to {
        if !files::list(folder)?.is_empty() {
            bail!(BadInput::new(
                format!("{} is not empty", folder.display()),
                "name a new folder, and copy from there"
            ));
        }
        let below = |path: &str| folder.join(path.trim_start_matches('/'));
        for (path, file) in &rendered.files {
            files::write(&below(path), file.content(), if is_private(file) { files::PRIVATE } else { files::PUBLIC })?;
        }
        rendered
            .links
            .iter()
            .try_for_each(|(link, target)| files::ensure_link(&below(link), target.as_ref()).map(drop))?;
    }
    let shown = |file: &File| (!is_private(file)).then(|| file.content().to_owned());
    match (global.output, &to) {
        (Format::Json, _) => {
            let listed: Vec<_> = rendered
                .files
                .iter()
                .map(|(path, file)| json!({"path": path, "private": is_private(file), "content": shown(file)}))
                .collect();
            let units: Vec<String> = rendered.units.keys().map(|component| component.unit()).collect();
            output::json(&json!({"files": listed, "links": rendered.links, "units": units, "facts": facts}))
        }
        (Format::Text, Some(folder)) => {
            output::text(&format!("Wrote {} below {}.", output::count(rendered.files.len(), "file"), folder.display()))
        }
        (Format::Text, None) => {
            let texts = rendered
                .files
                .iter()
                .map(|(path, file)| format!("==> {path}\n{}\n", shown(file).unwrap_or("(private)\n".into())));
            output::text(
                &texts
                    .chain(rendered.links.iter().map(|(link, target)| format!("==> {link} -> {target}\n")))
                    .collect::<String>(),
            )
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
