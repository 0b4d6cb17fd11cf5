apiVersion: v2
name: baton
description: A disaggregated model server for text and images
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
