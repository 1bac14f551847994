//! A real nginx.

use std::fs;
use std::net::Ipv4Addr;

use super::*;

pub const PORT: u16 = 8080;

/// Starts nginx on `host`, passing [`PORT`] on to `[::1]:9000`.
/// An app that listens on 127.0.0.1:9000 alone answers "hello".
pub fn start(lab: &Lab, host: &Host) -> Result<Process> {
    let directory = lab.directory().join(format!("nginx-{host}"));
    fs::create_dir_all(&directory)?;
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; user root; pid nginx.pid; events {{}}
        http {{
            access_log off; {temporary}
            server {{ listen {PORT}; location / {{ proxy_pass http://[::1]:9000; }} }}
            server {{ listen 127.0.0.1:9000; return 200 hello; }}
        }}"
    );
    fs::write(directory.join("nginx.conf"), config)?;
    let nginx = host.spawn(
        "nginx",
        host.command("nginx")
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(&directory),
    )?;
    eventually(|| host.get((Ipv4Addr::LOCALHOST, 9000), "/"))?;
    Ok(nginx)
}
