//! `--write-config-to`: settings as a `KubeProxyConfiguration`.

use anyhow::Result;
use serde_json::json;

use super::file::{API_VERSION, KIND, path_of};
use super::setting::Kind;
use super::values::Values;
use super::{gates, parse, table};

/// A file that gives the same settings as `values`.
pub fn render(values: &Values) -> Result<String> {
    let nftables = values.text(&table::MODE) == "nftables";
    let mut root = json!({"apiVersion": API_VERSION, "kind": KIND});
    for setting in table::KUBE_PROXYS
        .iter()
        .filter(|setting| !setting.field.is_empty())
    {
        let text = values.text(setting);
        let path = path_of(setting, nftables);
        *path
            .split('.')
            .fold(&mut root, |section, key| &mut section[key]) = match setting.kind {
            Kind::Switch => values.switch(setting).into(),
            Kind::Integer(..) => values.integer::<i64>(setting)?.into(),
            _ if *setting == table::FEATURE_GATES => gates::pairs(text)
                .filter_map(|(name, on)| Some((name, parse::switch(on).ok()?)))
                .collect(),
            Kind::List(_) => parse::list(text).collect(),
            _ => text.into(),
        };
    }
    Ok(serde_saphyr::to_string(&root)?)
}
