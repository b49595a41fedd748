"""The findings about etcd, its members, leases and watches. Like all diagnosis, they read only observations."""
