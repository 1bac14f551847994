//! The ways into a Service through the first node, and connections held open along them.

use super::*;

pub type Path<'a> = (&'a Host, Request);

/// To the ClusterIP from a pod and the node, and to the NodePort from those and from outside.
fn paths_on<'a>(
    lab: &'a Lab,
    service: &Service,
    channels: impl Iterator<Item = Channel>,
) -> Vec<Path<'a>> {
    let node = &lab.nodes[0];
    let on_channel = |channel| {
        let (cluster_ip, node_port) = (
            service.on_cluster_ip(channel),
            service.on_node(node, channel),
        );
        [
            (&node.pods[0], cluster_ip),
            (&node.host, cluster_ip),
            (&node.pods[0], node_port),
            (&node.host, node_port),
            (&lab.outside, node_port),
        ]
    };
    channels.flat_map(on_channel).collect()
}

pub fn paths<'a>(lab: &'a Lab, service: &Service) -> Vec<Path<'a>> {
    paths_on(lab, service, lab.channels())
}

pub fn tcp_paths<'a>(lab: &'a Lab, service: &Service) -> Vec<Path<'a>> {
    paths_on(lab, service, lab.families().map(Family::tcp))
}

pub fn udp_paths<'a>(lab: &'a Lab, service: &Service) -> Vec<Path<'a>> {
    paths_on(lab, service, lab.families().map(Family::udp))
}

/// Those whose client is the first node itself.
pub fn by_node<'a>(lab: &Lab, mut paths: Vec<Path<'a>>) -> Vec<Path<'a>> {
    paths.retain(|(client, _)| client.name == lab.nodes[0].name);
    paths
}

/// Those of pods and outside clients, which TC translates.
pub fn through_tc<'a>(lab: &Lab, mut paths: Vec<Path<'a>>) -> Vec<Path<'a>> {
    paths.retain(|(client, _)| client.name != lab.nodes[0].name);
    paths
}

/// Those on which a scheduler picks: all but the node's UDP, for which netfilter draws.
pub fn scheduled_paths<'a>(lab: &'a Lab, service: &Service) -> Vec<Path<'a>> {
    [
        tcp_paths(lab, service),
        through_tc(lab, udp_paths(lab, service)),
    ]
    .concat()
}

/// Asks once along each path.
pub fn all_answer(paths: &[Path]) -> Result<()> {
    paths
        .iter()
        .try_for_each(|(client, request)| client.answer(*request).map(drop))
}

pub fn all_reach(paths: &[Path], backends: &[&Host]) -> Result<()> {
    paths
        .iter()
        .try_for_each(|(client, request)| client.reaches(*request, backends))
}

pub fn all_fail(paths: &[Path], failure: Failure) -> Result<()> {
    paths
        .iter()
        .try_for_each(|(client, request)| client.fails(*request, failure))
}

/// An open connection, and the answer that it must go on getting.
pub struct Held {
    pub connection: Connection,
    pub first: Answer,
    label: String,
}

impl Held {
    pub fn open(client: &Host, request: Request) -> Result<Self> {
        let label = format!("the connection from {client} to {request}");
        let mut connection = client.connect(request).context(label.clone())?;
        let first = connection.ask().context(label.clone())?;
        ensure!(
            first.peer == request.to,
            "{label} is answered from {}",
            first.peer
        );
        Ok(Self {
            connection,
            first,
            label,
        })
    }

    pub fn open_all(paths: &[Path]) -> Result<Vec<Self>> {
        paths
            .iter()
            .map(|(client, request)| Self::open(client, *request))
            .collect()
    }

    /// Opens `count` connections, one after the other.
    pub fn open_many(client: &Host, request: Request, count: usize) -> Result<Vec<Self>> {
        Self::open_all(&vec![(client, request); count])
    }

    /// Before any NAT.
    pub fn own_address(&self) -> Result<std::net::SocketAddr> {
        self.connection
            .socket
            .local_addr()?
            .as_socket()
            .context("no address")
    }

    pub fn ask(&mut self) -> Result<Answer> {
        self.connection.ask().with_context(|| self.label.clone())
    }

    pub fn check(&mut self) -> Result<()> {
        let answer = self.ask()?;
        ensure!(
            answer == self.first,
            "{}: {answer:?} after {:?}",
            self.label,
            self.first
        );
        Ok(())
    }

    pub fn check_all(held: &mut [Self]) -> Result<()> {
        held.iter_mut().try_for_each(Self::check)
    }

    /// Closes a TCP connection in order, and returns once the server's FIN has passed the proxy.
    pub fn finish(self) -> Result<()> {
        let mut socket = self.connection.socket;
        socket.shutdown(std::net::Shutdown::Write)?;
        std::io::copy(&mut socket, &mut std::io::sink()).context(self.label)?;
        Ok(())
    }

    /// Closes a TCP connection with a reset.
    pub fn reset(self) -> Result<()> {
        // Unlike `close`, this acts at once even while another test's fork holds a copy of the socket.
        Ok(rustix::net::connect_unspec(&self.connection.socket)?)
    }
}
