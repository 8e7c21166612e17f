"""Workers as Ray actors, and the connection to Ray. No other package imports Ray.

Start with `pool`, the driver's side, which runs an `actor` for each worker and follows it in an `actor_state`. It
publishes `metrics`, and shares a cluster with other jobs through `arbiter`. It reaches Ray through `shared_connection`,
which lets a process's runs share the one connection that `connection` opens. With no cluster to use, that starts a
`node`, which runs under the program `supervisor`, and which `idle_ray` keeps between runs. Its workers begin with
`preload`. `token` finds a cluster's token, `node_probe` serves `tilewright doctor`, and `compat` holds every use of
Ray's private interface.

Only `actor` and `preload` import Ray at their tops, since that is slow. Never put `cluster/` on `sys.path`: this folder
would hide Ray.
"""
