# All that the user wants to change. Given to the provider as it is, this replaces the whole generated config.
cluster-config:
  dns:
    upstream-nameservers: [8.8.8.8]
  local-storage:
    reclaim-policy: Retain
  load-balancer:
    l2-mode: true
  ingress:
    enabled: false
