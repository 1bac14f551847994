//! What the log says about a configuration.

use std::fmt;

/// Something about the configuration that its author should read in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    NoMeaning(String),
    OtherMode(String),
    Overridden {
        flag: &'static str,
        field: &'static str,
    },
    UnknownField {
        path: String,
        similar: Option<&'static str>,
    },
    Advice(&'static str),
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoMeaning(name) => {
                write!(f, "{name} has no meaning for ebpf-proxy and is ignored")
            }
            Self::OtherMode(name) => write!(f, "{name} belongs to another mode and is ignored"),
            Self::Overridden { flag, field } => {
                write!(
                    f,
                    "--{flag} is ignored: the --config file overrides it; set {field} there"
                )
            }
            Self::UnknownField { path, similar } => {
                let path = path.escape_debug();
                write!(f, "unknown field {path} in the --config file is ignored")?;
                similar.map_or(Ok(()), |similar| write!(f, "; did you mean {similar}?"))
            }
            Self::Advice(advice) => f.write_str(advice),
        }
    }
}
