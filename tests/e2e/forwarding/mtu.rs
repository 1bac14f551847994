//! Packets that fill the MTU, or are longer.

use std::net::SocketAddr;

use super::*;

matrix!(each_cni: datagrams_of_any_size_pass_once_their_senders_have_learnt(two()));
matrix!(tc_and_xdp: a_narrow_way_is_told_to_the_sender(two()));
matrix!(once: fragments_pass_in_any_order(two()));

fn datagrams_of_any_size_pass_once_their_senders_have_learnt(lab: &Lab) -> Result<()> {
    let other = &lab.nodes[1];
    for (mode, backend) in MODES
        .into_iter()
        .flat_map(|mode| [(mode, &other.pods[0]), (mode, &other.host)])
    {
        let service = create(lab, balancer(mode, &[backend]))?;
        for family in lab.families() {
            // With the MSS clamped, TCP needs no ICMP.
            let address = service.balancer_ip[family];
            sees_client(lab, service.on_balancer(family.tcp()).size(200_000))?;
            ensure!(
                !lab.outside
                    .sh(format!("ip route get {address}"))?
                    .contains("mtu")
            );
            for size in [1380, 1440, 4000, 30_000] {
                eventually(|| {
                    sees_client(
                        lab,
                        service.on_balancer(family.udp()).size(size).impatient(),
                    )
                })
                .with_context(|| format!("{mode} to {backend}"))?;
            }
            if lab.cni() != Cni::Vxlan {
                ensure_mentions(
                    &lab.outside.sh(format!("ip route get {address}"))?,
                    &[family.pick("mtu 1464", "mtu 1444")],
                )?;
            }
        }
    }
    Ok(())
}

/// Under `tunnel` the entry node makes the error. Under `direct` a router does, for the frontend's address.
fn a_narrow_way_is_told_to_the_sender(lab: &Lab) -> Result<()> {
    let [entry, other, router] = &lab.nodes;
    let (backend, client) = (&other.pods[0], lab.outside.ip);
    let narrow = |node: &Node| {
        node.sh_per_family(|family| {
            format!("ip route replace {} dev eth0 mtu lock 1300", client[family])
        })
    };
    let learns = |service: &Service| {
        backend.sh("ip route flush cache; ip -6 route flush cache")?;
        for family in lab.families() {
            eventually(|| sees_client(lab, service.on_balancer(family.tcp()).size(50_000)))?;
            ensure_mentions(
                &backend.sh(format!("ip route get {}", client[family]))?,
                &["mtu 1300"],
            )?;
        }
        anyhow::Ok(())
    };
    let [tunnel, direct] = [
        create(lab, balancer("tunnel", &[backend]))?,
        create(lab, balancer("direct", &[backend]))?,
    ];
    narrow(entry)?;
    learns(&tunnel).context("tunnel")?;
    narrow(router)?;
    router
        .sh("sysctl -qw net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0")?;
    router.sh_per_family(|family| {
        format!(
            "ip route add {} via {}",
            direct.balancer_ip[family], entry.ip[family]
        )
    })?;
    other.sh_per_family(|family| {
        format!("ip route add {} via {}", client[family], router.ip[family])
    })?;
    learns(&direct).context("direct")
}

fn fragments_pass_in_any_order(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    backend.nft(format!(
        "table inet seen {{ counter whole {{}}; chain in {{ type filter hook input priority 0
            udp dport {SERVER_PORT} udp length 3008 counter name whole; }}; }}"
    ))?;
    let (service, mut sent) = (create(lab, balancer("tunnel", &[backend]))?, 0);
    for family in lab.families() {
        let (from, to) = (
            SocketAddr::new(lab.outside.ip[family], 5000),
            service.on_balancer(family.udp()).to,
        );
        for order in [[2, 0, 1], [0, 1, 2], [2, 1, 0], [1, 0, 2]] {
            sent += 1;
            let fragments = raw::fragments(from, to, sent, 1200, &[b' '; 3000])?;
            raw::send(
                &lab.outside,
                to.ip(),
                order.map(|index| fragments[index].clone()),
            )?;
            eventually(|| {
                ensure_eq!(
                    counted(backend, "inet seen whole")?,
                    u64::from(sent),
                    "{order:?} to {to}"
                );
                Ok(())
            })?;
        }
    }
    Ok(())
}
