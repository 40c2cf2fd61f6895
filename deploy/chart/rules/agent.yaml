# Prometheus alert rules for the agent. Each threshold is a share of a lifetime, so they fit 15 minutes and a year alike.
groups:
  - name: kubetrust-agent
    interval: 30s
    rules:
      - record: certificate:kubetrust_life_left:ratio
        expr: (x509_cert_not_after - time()) / kubetrust_certificate_lifetime_seconds

      # Renewal is due when a third is left.
      - alert: KubetrustRenewalOverdue
        expr: certificate:kubetrust_life_left:ratio{renewed_by=~"kubetrust|distribution|external"} > 0 < 0.2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.certificate }} on {{ $labels.instance }} should have been renewed by now"

      # A kubelet rotates, and the agent restarts the API server, when as little as a tenth is left.
      - alert: KubetrustCertificateNearlyExpired
        expr: certificate:kubetrust_life_left:ratio{renewed_by!~"rotation|nobody"} > 0 < 0.05
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.certificate }} on {{ $labels.instance }} is about to expire"

      # Hardly any client verifies a kubelet's self-signed certificate.
      - alert: KubetrustCertificateExpired
        expr: certificate:kubetrust_life_left:ratio{renewed_by!="nobody"} <= 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.certificate }} on {{ $labels.instance }} has expired"

      - alert: KubetrustAuthorityEnding
        expr: certificate:kubetrust_life_left:ratio{renewed_by="rotation"} > 0 < 0.1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.certificate }} is in the last tenth of its life; run kubetrust rotate-ca"

      # The cluster works until then, which may be weeks away.
      - alert: KubetrustNextStartAtRisk
        expr: kubetrust_start_hazard > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.filepath }} on {{ $labels.instance }} endangers the next start; run kubetrust doctor"

      # Under a timer, the agent runs at least 24 times in a lifetime, and at least hourly.
      - alert: KubetrustAgentFailing
        expr: >-
          time() - kubetrust_agent_last_success_timestamp_seconds
          > on (job, instance)
          clamp(min by (job, instance) (kubetrust_certificate_lifetime_seconds) / 12, 150, 7200)
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "the agent on {{ $labels.instance }} is failing or has stopped; its log says why"

      # The agent probes each signer, so this fires long before a renewal is due.
      - alert: KubetrustSignerFailing
        expr: kubetrust_signer_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "the signer of {{ $labels.ca }} can't sign for {{ $labels.instance }}; run kubetrust doctor --live"

      # A token that can be renewed never gets this near its end.
      - alert: KubetrustSignerTokenExpiring
        expr: kubetrust_signer_token_expiry_timestamp_seconds - time() < kubetrust_signer_token_lifetime_seconds / 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "the Vault token for {{ $labels.ca }} on {{ $labels.instance }} is near its end; give it a new one"

      # A process that keeps its old certificate has a third of the lifetime left.
      - alert: KubetrustRestartOwed
        expr: >-
          time() - kubetrust_agent_restart_owed_since_timestamp_seconds
          > on (job, instance) group_left ()
          clamp_max(min by (job, instance) (kubetrust_certificate_lifetime_seconds) / 5, 86400)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.instance }} still runs on its old files"

      # A kubelet asks when as little as a tenth of its lifetime is left, and a join gives up after five minutes.
      - alert: KubetrustRequestsWaiting
        expr: time() - kubetrust_agent_request_waiting_since_timestamp_seconds > 60
        labels: { severity: critical }
        annotations:
          summary: "approved requests for {{ $labels.signer }} are not being signed; the agents' logs say why"

      - alert: KubetrustWorkerNotRecorded
        expr: kubetrust_worker_recovery_recorded == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} may not recover after a shutdown; its agent's log says why"

      # A worker that waits asks at least every 30 seconds.
      - alert: KubetrustWorkerRecoveryFailing
        expr: increase(kubetrust_worker_recovery_requests_total{result="failed"}[3m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "the agent on {{ $labels.instance }} can't answer workers; its log says why"

      - alert: KubetrustAgentGone
        expr: >-
          max by (job, instance) (last_over_time(kubetrust_agent_last_success_timestamp_seconds[1h]))
          unless on (job, instance) kubetrust_agent_last_success_timestamp_seconds
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "the agent on {{ $labels.instance }} no longer reports"
