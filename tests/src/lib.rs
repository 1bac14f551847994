//! A Kubernetes cluster in network namespaces.
