namespace: noderoll
name: hosts
version: 0.1.0
readme: README.md
description: Install noderoll's agent, and change a Kubernetes host only while it is drained
authors: [The noderoll project]
license: [Apache-2.0]
tags: [infrastructure, linux, kubernetes]
repository: ""
