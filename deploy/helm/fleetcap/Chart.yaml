apiVersion: v2
name: fleetcap
description: The control plane for fleet-wide concurrency limits
type: application
version: 0.2.0
appVersion: "0.1.0"
