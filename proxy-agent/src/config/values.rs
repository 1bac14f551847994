//! Flags and file merged: for each setting, the text that counts and where it came from.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::flags::Flags;
use super::note::Note;
use super::setting::{Precedence, Setting};
use super::{file, parse, table};

struct Given {
    setting: &'static Setting,
    /// The flag, or the file and its field.
    origin: String,
    text: String,
}

/// Each text has passed the check of its setting's kind.
pub struct Values {
    /// The last for a setting counts.
    given: Vec<Given>,
    pub file: Option<PathBuf>,
}

impl Values {
    pub fn merge(flags: &Flags, notes: &mut Vec<Note>) -> Result<Self> {
        let file = flags
            .0
            .iter()
            .find(|(setting, text)| **setting == table::CONFIG && !text.is_empty());
        let mut values = Self {
            given: Vec::new(),
            file: file.map(|(_, path)| path.into()),
        };
        if let Some(path) = &values.file {
            let fields = file::read(path, notes)?.into_iter().map(|field| Given {
                setting: field.setting,
                origin: format!("{}: {}", path.display(), field.path),
                text: field.text,
            });
            values.given.extend(fields);
        }
        for (setting, text) in &flags.0 {
            let origin = format!("--{}", setting.flag);
            if let Err(allowed) = setting.kind.check(text) {
                bail!("{origin}: {text:?} {allowed}");
            }
            if !setting.has_meaning() {
                notes.push(Note::NoMeaning(origin));
            } else if let Some(field) = values.overriding_field(setting, text) {
                notes.push(Note::Overridden {
                    flag: setting.flag,
                    field,
                });
            } else {
                values.given.push(Given {
                    setting,
                    origin,
                    text: text.clone(),
                });
            }
        }
        Ok(values)
    }

    fn overriding_field(&self, setting: &Setting, text: &str) -> Option<&'static str> {
        self.file.as_ref()?;
        match setting.precedence {
            _ if *setting == table::HEALTH_PORT => Some(table::HEALTH_ADDRESS.field),
            _ if *setting == table::METRICS_PORT => Some(table::METRICS_ADDRESS.field),
            Precedence::File => Some(file::path_of(
                setting,
                self.text(&table::MODE) == "nftables",
            )),
            Precedence::FileIfSet if self.is_given(setting) && self.text(setting) != text => {
                Some(setting.field)
            }
            Precedence::FileIfSet | Precedence::Flag => None,
        }
    }

    fn find(&self, setting: &Setting) -> Option<&Given> {
        self.given.iter().rfind(|given| given.setting == setting)
    }

    pub fn is_given(&self, setting: &Setting) -> bool {
        self.find(setting).is_some()
    }

    /// The flag, or the file and its field, for a message.
    pub fn origin(&self, setting: &Setting) -> String {
        match (self.find(setting), &self.file) {
            (Some(given), _) => given.origin.clone(),
            (None, Some(file)) if !setting.field.is_empty() => {
                format!("{}: {}", file.display(), setting.field)
            }
            (None, _) => format!("--{}", setting.flag),
        }
    }

    /// As given, even if empty.
    pub fn given(&self, setting: &Setting) -> Option<&str> {
        self.find(setting).map(|given| given.text.as_str())
    }

    /// As given, or else the default.
    pub fn text(&self, setting: &Setting) -> &str {
        self.given(setting)
            .filter(|text| !text.is_empty())
            .map_or(setting.default, |text| setting.spell(text))
    }

    pub fn optional<T: for<'a> From<&'a str>>(&self, setting: &Setting) -> Option<T> {
        Some(self.text(setting))
            .filter(|text| !text.is_empty())
            .map(T::from)
    }

    /// `parse` fails with what is allowed, to which this adds the origin and the text.
    pub fn parse<T>(
        &self,
        setting: &Setting,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T> {
        let text = self.text(setting);
        parse(text).map_err(|allowed| anyhow!("{}: {text:?} {allowed}", self.origin(setting)))
    }

    pub fn switch(&self, setting: &Setting) -> bool {
        parse::switch(self.text(setting)) == Ok(true)
    }

    pub fn duration(&self, setting: &Setting) -> Result<Duration> {
        self.parse(setting, parse::duration)
    }

    pub fn integer<T: FromStr>(&self, setting: &Setting) -> Result<T> {
        self.parse(setting, |text| {
            text.parse().map_err(|_| "is out of range".into())
        })
    }
}
