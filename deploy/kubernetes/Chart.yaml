apiVersion: v2
name: anabranch
description: A partitioned event log that speaks Kafka's protocol
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
