# Prometheus alert rules. A cluster is whatever shares `job` and `namespace`. alerts-test.yml tests them.
groups:
  - name: anabranch
    rules:
      - alert: AnabranchClusterGone
        expr: |-
          count by (job, namespace) (max_over_time(anabranch_ready[1d]))
          unless count by (job, namespace) (anabranch_ready)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No server of the cluster can be scraped."
          runbook: docs/operate/monitoring.md#anabranchclustergone

      - alert: AnabranchNoMetadataLeader
        expr: |-
          count by (job, namespace) (anabranch_ready)
          unless on (job, namespace) anabranch_metadata_leader == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The metadata service has no leader, so nothing fails over."
          runbook: docs/operate/monitoring.md#anabranchnometadataleader

      - alert: AnabranchMetadataNodeDown
        expr: max by (job, namespace) (anabranch_metadata_nodes) - count by (job, namespace) (anabranch_metadata_nodes) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} of the metadata nodes cannot be scraped."
          runbook: docs/operate/monitoring.md#anabranchmetadatanodedown

      - alert: AnabranchBrokerDown
        expr: max by (job, namespace) (anabranch_down_brokers) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} of the brokers are down."
          runbook: docs/operate/monitoring.md#anabranchbrokerdown

      - alert: AnabranchNoCoordinator
        expr: max by (job, namespace) (anabranch_live_coordinators) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No coordinator is running, so groups cannot join or commit."
          runbook: docs/operate/monitoring.md#anabranchnocoordinator

      - alert: AnabranchNotReady
        expr: anabranch_ready == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 30 minutes."
          runbook: docs/operate/monitoring.md#anabranchnotready

      - alert: AnabranchOfflinePartitions
        expr: max by (job, namespace) (anabranch_offline_partitions) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions have no leader."
          runbook: docs/operate/monitoring.md#anabranchofflinepartitions

      - alert: AnabranchBelowMinInSync
        expr: sum by (job, namespace) (anabranch_under_min_isr_partitions) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions have too few replicas in sync to take writes."
          runbook: docs/operate/monitoring.md#anabranchbelowmininsync

      - alert: AnabranchUnderReplicated
        expr: sum by (job, namespace) (anabranch_under_replicated_partitions) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} partitions have a replica out of sync."
          runbook: docs/operate/monitoring.md#anabranchunderreplicated

      - alert: AnabranchReplicaFailed
        expr: anabranch_failed_replicas > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Broker {{ $labels.broker }} has {{ $value }} replicas that it cannot use."
          runbook: docs/operate/monitoring.md#anabranchreplicafailed

      - alert: AnabranchDiskFilling
        expr: anabranch_disk_available_bytes / anabranch_disk_size_bytes < 0.15
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.node }} has {{ $value | humanizePercentage }} free."
          runbook: docs/operate/monitoring.md#anabranchdiskfilling

      - alert: AnabranchProduceErrors
        expr: sum by (job, namespace, code) (rate(anabranch_produce_errors_total{code!~"NotLeader|EarlierBatchFailed"}[2m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Writes keep failing with {{ $labels.code }}."
          runbook: docs/operate/monitoring.md#anabranchproduceerrors

      - alert: AnabranchSlowWrites
        expr: histogram_quantile(0.99, rate(anabranch_produce_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One write in a hundred to {{ $labels.instance }} takes over a second."
          runbook: docs/operate/monitoring.md#anabranchslowwrites

      - alert: AnabranchGroupLagging
        expr: max by (job, namespace, group) (anabranch_queue_backlog_seconds or anabranch_group_lag_seconds) > 900
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} is {{ $value | humanizeDuration }} behind."
          runbook: docs/operate/monitoring.md#anabranchgrouplagging

      - alert: AnabranchPartitionStalled
        expr: |-
          max by (job, namespace, group, topic, partition) (anabranch_group_lag_records) > 0
          and max by (job, namespace, group, topic, partition) (anabranch_group_committed_offset)
            == max by (job, namespace, group, topic, partition) (anabranch_group_committed_offset offset 5m)
          and on (job, namespace, group) max_over_time(anabranch_group_members[10m]) > 0
          unless on (job, namespace, group, topic, partition) max_over_time(anabranch_queue_delayed_records[10m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} has members, yet commits nothing of {{ $labels.topic }}-{{ $labels.partition }}."
          runbook: docs/operate/monitoring.md#anabranchpartitionstalled

      - alert: AnabranchPositionNearRetention
        expr: max by (job, namespace, group, topic) (anabranch_group_retention_ratio) > 0.8
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Retention is about to delete, or has deleted, records of {{ $labels.topic }} that group {{ $labels.group }} has not read."
          runbook: docs/operate/monitoring.md#anabranchpositionnearretention

      - alert: AnabranchQueueFull
        expr: max by (job, namespace, group, topic) (anabranch_queue_full) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} has too many waiting records in {{ $labels.topic }}, so later ones are delivered late."
          runbook: docs/operate/monitoring.md#anabranchqueuefull

      - alert: AnabranchQueueRecordsExpired
        expr: sum by (job, namespace, group, topic) (increase(anabranch_queue_expired_records_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Records of {{ $labels.topic }} were deleted before group {{ $labels.group }} had finished them."
          runbook: docs/operate/monitoring.md#anabranchqueuerecordsexpired

      - alert: AnabranchDeadLettersFailing
        expr: max by (job, namespace, group) (anabranch_queue_dead_letters_failing) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The dead letters of group {{ $labels.group }} cannot be written."
          runbook: docs/operate/monitoring.md#anabranchdeadlettersfailing

      - alert: AnabranchLaneRecordsLost
        expr: sum by (job, namespace) (increase(anabranch_lane_reads_below_start_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A lane was read from a place that retention had passed."
          runbook: docs/operate/monitoring.md#anabranchlanerecordslost

      - alert: AnabranchRebalancingOften
        expr: |-
          max by (job, namespace, group) (anabranch_group_rebalances_total)
          - max by (job, namespace, group) (anabranch_group_rebalances_total offset 5m) > 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} keeps rebalancing."
          runbook: docs/operate/monitoring.md#anabranchrebalancingoften

      - alert: AnabranchMirrorBehind
        expr: |-
          max by (job, namespace, mirror) (anabranch_mirror_lag_seconds) > 60
          unless on (job, namespace, mirror) anabranch_mirror_paused == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The mirror {{ $labels.mirror }} is {{ $value | humanizeDuration }} behind its source."
          runbook: docs/operate/monitoring.md#anabranchmirrorbehind

      - alert: AnabranchMirrorFailing
        expr: max by (job, namespace, mirror) (anabranch_mirror_problems) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The mirror {{ $labels.mirror }} cannot copy all that it should."
          runbook: docs/operate/monitoring.md#anabranchmirrorfailing

      - alert: AnabranchMirrorSourceWritten
        expr: max by (job, namespace, mirror, topic) (anabranch_mirror_late_records) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.topic }} is promoted, and the source of {{ $labels.mirror }} has {{ $value }} offsets of it that are not here."
          runbook: docs/operate/monitoring.md#anabranchmirrorsourcewritten

      - alert: AnabranchBackupLate
        expr: |-
          max by (job, namespace) (anabranch_backup_age_seconds)
          > 2 * max by (job, namespace) (anabranch_backup_interval_seconds) + 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The backup in the bucket is {{ $value | humanizeDuration }} old."
          runbook: docs/operate/monitoring.md#anabranchbackuplate

      - alert: AnabranchBucketFailing
        expr: max by (job, namespace, broker) (anabranch_bucket_problems) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Broker {{ $labels.broker }} cannot use the bucket, or finds an object missing."
          runbook: docs/operate/monitoring.md#anabranchbucketfailing

      - alert: AnabranchCertificateExpiring
        expr: min by (job, namespace, file, subject) (anabranch_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.subject }} in {{ $labels.file }} expires in {{ $value | humanizeDuration }}."
          runbook: docs/operate/monitoring.md#anabranchcertificateexpiring

      - alert: AnabranchMetricsWithheld
        expr: max by (job, namespace) (anabranch_metrics_withheld) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Prometheus does not log in, so it gets no lag, and no alert that names a topic or a group can fire."
          runbook: docs/operate/monitoring.md#anabranchmetricswithheld
