# promtool test rules alerts-test.yml
rule_files: [alerts.yml]

tests:
  - name: only a partition that stands still, with records waiting and members to read them, is stalled
    interval: 1m
    input_series:
      # Its members crash, and are started again.
      - { series: 'anabranch_group_members{group="g"}', values: 2x6 0x1 2 0x3 2x8 }
      - { series: 'anabranch_group_members{group="stopped"}', values: 0x20 }
      # The group moves to another coordinator meanwhile.
      - { series: 'anabranch_group_committed_offset{group="g",partition="stuck",instance="a"}', values: 7x7 stale }
      - { series: 'anabranch_group_committed_offset{group="g",partition="stuck",instance="b"}', values: _x8 7x12 }
      - { series: 'anabranch_group_lag_records{group="g",partition="stuck"}', values: 1+1x20 }
      - { series: 'anabranch_group_committed_offset{group="g",partition="slow"}', values: 0+1x20 }
      - { series: 'anabranch_group_lag_records{group="g",partition="slow"}', values: 1+9x20 }
      - { series: 'anabranch_group_committed_offset{group="g",partition="quiet"}', values: 7x20 }
      - { series: 'anabranch_group_lag_records{group="g",partition="quiet"}', values: 0x20 }
      - { series: 'anabranch_group_committed_offset{group="stopped",partition="0"}', values: 7x20 }
      - { series: 'anabranch_group_lag_records{group="stopped",partition="0"}', values: 5x20 }
    promql_expr_test:
      - expr: count by (alertname, partition) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="AnabranchPartitionStalled",partition="stuck"}', value: 1 }

  - name: a position is reported before retention reaches it
    interval: 1m
    input_series:
      - { series: 'anabranch_group_retention_ratio{group="late",partition="0"}', values: 0.79+0.01x20 }
      - { series: 'anabranch_group_retention_ratio{group="fine",partition="0"}', values: 0.5x20 }
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="AnabranchPositionNearRetention",group="late"}', value: 1 }

  - name: a queue is reported for its faults, and not for records that wait on purpose
    interval: 1m
    input_series:
      - { series: 'anabranch_group_members{group="delaying"}', values: 2x20 }
      - { series: 'anabranch_group_committed_offset{group="delaying",partition="0"}', values: 7x20 }
      - { series: 'anabranch_group_lag_records{group="delaying",partition="0"}', values: 5x20 }
      - { series: 'anabranch_group_lag_seconds{group="delaying",partition="0"}', values: 1000+60x20 }
      - { series: 'anabranch_queue_delayed_records{group="delaying",partition="0"}', values: 5x20 }
      - { series: 'anabranch_queue_backlog_seconds{group="delaying",partition="0"}', values: 0x20 }
      - { series: 'anabranch_queue_expired_records_total{group="delaying",partition="0"}', values: 3x20 }
      - { series: 'anabranch_queue_backlog_seconds{group="behind",partition="0"}', values: 1000+60x20 }
      - { series: 'anabranch_queue_full{group="full",partition="0"}', values: 1x20 }
      - { series: 'anabranch_queue_expired_records_total{group="overtaken",partition="0"}', values: 0x10 3x9 }
      - { series: 'anabranch_queue_dead_letters_failing{group="failing",partition="0"}', values: 1x20 }
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - { labels: '{alertname="AnabranchGroupLagging",group="behind"}', value: 1 }
          - { labels: '{alertname="AnabranchQueueFull",group="full"}', value: 1 }
          - { labels: '{alertname="AnabranchQueueRecordsExpired",group="overtaken"}', value: 1 }
          - { labels: '{alertname="AnabranchDeadLettersFailing",group="failing"}', value: 1 }

  - name: a cluster whose servers all vanish is reported
    interval: 1m
    input_series:
      - { series: 'anabranch_ready{job="dead"}', values: 1x2 stale }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="AnabranchClusterGone",job="dead"}', value: 1 }

  - name: a cluster lacks a leader whether its metadata nodes say so or are gone
    interval: 1m
    input_series:
      - { series: 'anabranch_ready{job="sound"}', values: 1x10 }
      - { series: 'anabranch_metadata_leader{job="sound"}', values: 1x10 }
      - { series: 'anabranch_ready{job="split"}', values: 1x10 }
      - { series: 'anabranch_metadata_leader{job="split"}', values: 0x10 }
      - { series: 'anabranch_metadata_nodes{job="split"}', values: 3x10 }
      - { series: 'anabranch_ready{job="gone"}', values: 1x10 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="AnabranchNoMetadataLeader",job="split"}', value: 1 }
          - { labels: '{alertname="AnabranchMetadataNodeDown",job="split"}', value: 1 }
          - { labels: '{alertname="AnabranchNoMetadataLeader",job="gone"}', value: 1 }

  - name: a mirror is reported if it falls behind unpaused, fails, or has its source written after promotion
    interval: 1m
    input_series:
      - { series: 'anabranch_mirror_lag_seconds{mirror="slow",topic="a"}', values: 0+60x20 }
      - { series: 'anabranch_mirror_lag_seconds{mirror="fine",topic="b"}', values: 1x20 }
      - { series: 'anabranch_mirror_problems{mirror="fine"}', values: 0 1 1 0x17 }
      - { series: 'anabranch_mirror_late_records{mirror="fine",topic="c"}', values: 0x20 }
      - { series: 'anabranch_mirror_lag_seconds{mirror="paused",topic="d"}', values: 0+60x20 }
      - { series: 'anabranch_mirror_paused{mirror="paused"}', values: 1x20 }
      - { series: 'anabranch_mirror_problems{mirror="refused"}', values: 1x20 }
      - { series: 'anabranch_mirror_late_records{mirror="moved",topic="e"}', values: 0x14 3x5 }
    promql_expr_test:
      - expr: count by (alertname, mirror) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="AnabranchMirrorBehind",mirror="slow"}', value: 1 }
          - { labels: '{alertname="AnabranchMirrorFailing",mirror="refused"}', value: 1 }
          - { labels: '{alertname="AnabranchMirrorSourceWritten",mirror="moved"}', value: 1 }

  - name: a backup is reported if it misses two intervals or never begins, and a bucket if it keeps failing
    interval: 1m
    input_series:
      - { series: 'anabranch_backup_age_seconds{job="fine"}', values: 0+60x6 0+60x4 0+60x8 }
      - { series: 'anabranch_backup_interval_seconds{job="fine"}', values: 300x20 }
      - { series: 'anabranch_bucket_problems{job="fine"}', values: 0x16 1 1 1 0 }
      - { series: 'anabranch_backup_age_seconds{job="down"}', values: 0+60x20 }
      - { series: 'anabranch_backup_interval_seconds{job="down"}', values: 300x20 }
      - { series: 'anabranch_bucket_problems{job="down"}', values: 1x20 }
      - { series: 'anabranch_backup_age_seconds{job="new"}', values: Inf+0x20 }
      - { series: 'anabranch_backup_interval_seconds{job="new"}', values: 300x20 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - { labels: '{alertname="AnabranchBackupLate",job="down"}', value: 1 }
          - { labels: '{alertname="AnabranchBucketFailing",job="down"}', value: 1 }
          - { labels: '{alertname="AnabranchBackupLate",job="new"}', value: 1 }

  - name: a certificate is reported two weeks before it expires, and a scraper that does not log in
    interval: 1m
    input_series:
      - { series: 'anabranch_certificate_expiry_timestamp_seconds{job="fine"}', values: 1296000x10 }
      - { series: 'anabranch_metrics_withheld{job="fine"}', values: 0x10 }
      - { series: 'anabranch_certificate_expiry_timestamp_seconds{job="soon"}', values: 1123200x10 }
      - { series: 'anabranch_metrics_withheld{job="anonymous"}', values: 1x10 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - { labels: '{alertname="AnabranchCertificateExpiring",job="soon"}', value: 1 }
          - { labels: '{alertname="AnabranchMetricsWithheld",job="anonymous"}', value: 1 }
