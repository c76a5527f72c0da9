//! Parses a .tfvars file into the tree of `kubestead_spec::yaml`.

use hcl_edit::Span;
use hcl_edit::expr::{Expression, ObjectKey};
use hcl_edit::structure::Structure;
use kubestead_spec::yaml::{Kind, Node};
use kubestead_spec::{Diagnostic, Problem};

use crate::source::scalar;

pub fn parse(text: &str) -> Result<Node, Problem> {
    let body = hcl_edit::parser::parse_body(text).map_err(|error| {
        let at = error.location().offset();
        let cure = "check the brackets, quotes and commas from here on";
        Diagnostic::new(format!("this is not valid HCL: {}", error.message()), cure).at(at..at)
    })?;
    let entry = |structure: &Structure| match structure {
        Structure::Attribute(own) => Ok((scalar(own.key.as_str(), false, place(&own.key)), value(&own.value)?)),
        Structure::Block(block) => {
            let cure = "write `NAME = { ... }`, and import the .tfvars file, not a .tf file";
            Err(Diagnostic::new("a file of variables has no blocks", cure).at(place(block)))
        }
    };
    Ok(Node { span: 0..0, kind: Kind::Map(body.iter().map(entry).collect::<Result<_, Problem>>()?) })
}

fn place(item: &impl Span) -> std::ops::Range<usize> {
    item.span().unwrap_or_default()
}

fn value(expression: &Expression) -> Result<Node, Problem> {
    let span = place(expression);
    let computed = || {
        Diagnostic::new("a file of variables takes only plain values", "write the value itself, with text in quotes")
            .at(place(expression))
    };
    let kind = match expression {
        Expression::Null(_) => return Ok(scalar("null", true, span)),
        Expression::Bool(flag) => return Ok(scalar(&flag.value().to_string(), true, span)),
        Expression::Number(number) => return Ok(scalar(&number.value().to_string(), true, span)),
        Expression::String(text) => return Ok(scalar(text.value(), false, span)),
        Expression::Parenthesis(inner) => return value(inner.inner()),
        Expression::HeredocTemplate(heredoc) => {
            let parts = heredoc.template.iter().map(|part| Some(part.as_literal()?.as_str()));
            return Ok(scalar(&parts.collect::<Option<String>>().ok_or_else(computed)?, false, span));
        }
        Expression::Array(items) => Kind::List(items.iter().map(value).collect::<Result<_, _>>()?),
        Expression::Object(block) => {
            let entries = block.iter().map(|(key, own)| {
                let key = match key {
                    ObjectKey::Ident(name) => scalar(name.as_str(), false, place(name)),
                    ObjectKey::Expression(key) => value(key)?,
                };
                Ok((key, value(own.expr())?))
            });
            Kind::Map(entries.collect::<Result<_, Problem>>()?)
        }
        _ => return Err(computed()),
    };
    Ok(Node { span, kind })
}
