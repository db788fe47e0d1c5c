# A cluster as people run it. Each workload has the traits that matter to a drain of the project that it is named after.
# `standins/operators` makes a pod of each PodTemplate. The custom owners have no definitions, so no garbage collector takes their pods.

# Calico's operator tolerates the cordon, so the scheduler may put it straight back.
# Its preference takes the place of what draws it back in earnest: the drained node has its image, and is the emptiest.
apiVersion: v1
kind: Namespace
metadata: {name: tigera-operator}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: tigera-operator, namespace: tigera-operator}
spec:
  selector: {matchLabels: {app: tigera-operator}}
  template:
    metadata: {labels: {app: tigera-operator}}
    spec:
      terminationGracePeriodSeconds: 1
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists, effect: NoExecute}, {operator: Exists, effect: NoSchedule}]
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [w1]}]}}
      containers: [{name: operator, image: "registry.k8s.io/pause:3.10.1"}]
---
# Cilium's operator tolerates every taint, so nothing keeps it from coming back.
apiVersion: apps/v1
kind: Deployment
metadata: {name: cilium-operator, namespace: kube-system}
spec:
  selector: {matchLabels: {app: cilium-operator}}
  template:
    metadata: {labels: {app: cilium-operator}}
    spec:
      terminationGracePeriodSeconds: 1
      hostNetwork: true
      priorityClassName: system-cluster-critical
      tolerations: [{operator: Exists}]
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [w1]}]}}
      containers: [{name: operator, image: "registry.k8s.io/pause:3.10.1"}]
---
# metrics-server keeps its certificate in an emptyDir, and no annotation says that it may be lost.
apiVersion: apps/v1
kind: Deployment
metadata: {name: metrics-server, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: metrics-server}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata: {labels: {k8s-app: metrics-server}}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/os: linux}
      volumes: [{name: tmp-dir, emptyDir: {}}]
      containers:
        - {name: metrics-server, image: "registry.k8s.io/pause:3.10.1", volumeMounts: [{name: tmp-dir, mountPath: /tmp}]}
---
# Pod Security refuses every pod of this DaemonSet.
apiVersion: v1
kind: Namespace
metadata: {name: monitoring, labels: {pod-security.kubernetes.io/enforce: baseline}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node-exporter, namespace: monitoring}
spec:
  selector: {matchLabels: {app: node-exporter}}
  template:
    metadata: {labels: {app: node-exporter}}
    spec:
      hostNetwork: true
      hostPID: true
      tolerations: [{operator: Exists}]
      containers: [{name: exporter, image: "registry.k8s.io/pause:3.10.1"}]
---
# Two replicas that would rather be apart.
apiVersion: apps/v1
kind: Deployment
metadata: {name: pair}
spec:
  replicas: 2
  selector: {matchLabels: {app: pair}}
  template:
    metadata: {labels: {app: pair}}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: pair}}}}
      containers: [{name: main, image: "registry.k8s.io/pause:3.10.1"}]
---
# One replica for each worker, so an evicted one can only wait for its node.
apiVersion: apps/v1
kind: Deployment
metadata: {name: per-node}
spec:
  replicas: 3
  selector: {matchLabels: {app: per-node}}
  template:
    metadata: {labels: {app: per-node}}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: per-node}}}
      containers: [{name: main, image: "registry.k8s.io/pause:3.10.1"}]
---
# An ingress controller on a host port, which names its scratch volume for the cluster autoscaler.
apiVersion: apps/v1
kind: Deployment
metadata: {name: ingress}
spec:
  selector: {matchLabels: {app: ingress}}
  template:
    metadata:
      labels: {app: ingress}
      annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: buffers}
    spec:
      terminationGracePeriodSeconds: 1
      volumes: [{name: buffers, emptyDir: {}}]
      containers:
        - name: controller
          image: registry.k8s.io/pause:3.10.1
          ports: [{containerPort: 80, hostPort: 80}]
          volumeMounts: [{name: buffers, mountPath: /tmp}]
---
# A cache in memory, which must be beside the ingress controller.
apiVersion: apps/v1
kind: Deployment
metadata: {name: cache}
spec:
  selector: {matchLabels: {app: cache}}
  template:
    metadata: {labels: {app: cache}}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: ingress}}}
      volumes: [{name: entries, emptyDir: {medium: Memory}}]
      containers:
        - {name: main, image: "registry.k8s.io/pause:3.10.1", volumeMounts: [{name: entries, mountPath: /tmp}]}
---
# The lab has no metrics, so the real autoscaler acts only when a test moves its bounds.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: scaled}
spec: {minReplicas: 2, maxReplicas: 3, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: scaled}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: scaled}
spec:
  replicas: 2
  selector: {matchLabels: {app: scaled}}
  template:
    metadata:
      labels: {app: scaled}
      annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "true"}
    spec:
      terminationGracePeriodSeconds: 1
      volumes: [{name: work, emptyDir: {}}]
      containers:
        - {name: main, image: "registry.k8s.io/pause:3.10.1", volumeMounts: [{name: work, mountPath: /tmp}]}
---
# Its owner deletes it in the middle of a rollout.
apiVersion: apps/v1
kind: Deployment
metadata: {name: preview}
spec:
  selector: {matchLabels: {app: preview}}
  template:
    metadata: {labels: {app: preview}}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: "registry.k8s.io/pause:3.10.1"}]
---
# This namespace is deleted in the middle of a rollout. Its pods go first, and one of them never does.
# So its Deployments stay, and want pods that they may not make.
apiVersion: v1
kind: Namespace
metadata: {name: review}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: site, namespace: review}
spec:
  selector: {matchLabels: {app: site}}
  template:
    metadata: {labels: {app: site}}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: "registry.k8s.io/pause:3.10.1"}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: agent, namespace: review}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}, finalizers: [example.com/deregister]}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: w2}
      containers: [{name: main, image: "registry.k8s.io/pause:3.10.1"}]
---
# Both replicas crash, so their budget lets neither go.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: crashing}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: crashing}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: crashing}
spec:
  replicas: 2
  selector: {matchLabels: {app: crashing}}
  template:
    metadata: {labels: {app: crashing}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - {name: main, image: "lab.test/busybox:1", command: ["false"], readinessProbe: {tcpSocket: {port: 8080}}}
---
# A backup that gets one try. The set-up starts a run of it, since its own day is rare.
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup}
spec:
  schedule: 0 3 29 2 *
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        metadata: {labels: {app: backup}}
        spec:
          terminationGracePeriodSeconds: 1
          restartPolicy: Never
          containers: [{name: main, image: "lab.test/busybox:1", command: [sleep, "2147483647"]}]
---
# A Tekton task runs once, among emptyDirs that Tekton adds, and nothing makes it again.
apiVersion: v1
kind: Pod
metadata:
  name: build-pod
  labels: {app.kubernetes.io/managed-by: tekton-pipelines, tekton.dev/taskRun: build}
  ownerReferences: [{apiVersion: tekton.dev/v1, kind: TaskRun, name: build, uid: build, controller: true}]
spec:
  terminationGracePeriodSeconds: 1
  restartPolicy: Never
  volumes:
    - {name: tekton-internal-workspace, emptyDir: {}}
    - {name: tekton-internal-home, emptyDir: {}}
    - {name: tekton-internal-results, emptyDir: {}}
    - {name: tekton-internal-steps, emptyDir: {}}
    - {name: tekton-internal-bin, emptyDir: {}}
    - {name: tekton-internal-run-0, emptyDir: {}}
  containers:
    - name: step-build
      image: registry.k8s.io/pause:3.10.1
      volumeMounts: [{name: tekton-internal-workspace, mountPath: /workspace}]
---
# Longhorn's instance manager is bound to its node. Its budget, which has no owner, comes from the operator.
apiVersion: v1
kind: Namespace
metadata: {name: longhorn-system}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: instance-manager-w1, namespace: longhorn-system, labels: {operator: longhorn}}
template:
  metadata:
    labels: {longhorn.io/component: instance-manager, longhorn.io/node: w1}
    ownerReferences:
      - {apiVersion: longhorn.io/v1beta2, kind: InstanceManager, name: instance-manager-w1, uid: manager, controller: true}
  spec:
    terminationGracePeriodSeconds: 1
    nodeName: w1
    restartPolicy: Never
    containers: [{name: instance-manager, image: "registry.k8s.io/pause:3.10.1"}]
---
# Strimzi's budget allows nothing. Its drain cleaner sees the request to evict, and the operator then moves the broker.
apiVersion: v1
kind: Namespace
metadata: {name: kafka}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: strimzi-drain-cleaner}
webhooks:
  - name: drain-cleaner.lab.test
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kafka}}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}]
    clientConfig: {url: "https://@WEBHOOK@", caBundle: "@AUTHORITY@"}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: events-kafka
  namespace: kafka
  ownerReferences: [{apiVersion: kafka.strimzi.io/v1beta2, kind: Kafka, name: events, uid: events}]
spec: {minAvailable: 1, selector: {matchLabels: {strimzi.io/name: events-kafka}}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: events-kafka-0, namespace: kafka, labels: {operator: strimzi}}
template:
  metadata:
    labels: {app: kafka, strimzi.io/kind: Kafka, strimzi.io/name: events-kafka}
    ownerReferences:
      - {apiVersion: core.strimzi.io/v1beta2, kind: StrimziPodSet, name: events-kafka, uid: brokers, controller: true}
  spec:
    terminationGracePeriodSeconds: 1
    volumes: [{name: strimzi-tmp, emptyDir: {medium: Memory, sizeLimit: 5Mi}}]
    containers:
      - {name: kafka, image: "registry.k8s.io/pause:3.10.1", volumeMounts: [{name: strimzi-tmp, mountPath: /tmp}]}
---
# CloudNativePG guards the primary alone, and hands that role to a replica when the primary's node is cordoned.
# Node selectors take the place of its instances' local volumes.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pg-primary
  ownerReferences: [{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, name: pg, uid: pg, controller: true}]
spec: {minAvailable: 1, selector: {matchLabels: {cnpg.io/cluster: pg, cnpg.io/instanceRole: primary}}}
---
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: PodTemplate
    metadata: {name: pg-1, labels: {operator: cnpg}}
    template:
      metadata: &instance
        labels: {app: pg, cnpg.io/cluster: pg, cnpg.io/podRole: instance, cnpg.io/instanceRole: replica}
        ownerReferences: [{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, name: pg, uid: pg, controller: true}]
      spec:
        terminationGracePeriodSeconds: 1
        nodeSelector: {kubernetes.io/hostname: w1}
        volumes: &scratch [{name: scratch-data, emptyDir: {}}, {name: shm, emptyDir: {medium: Memory}}]
        containers: &postgres
          - name: postgres
            image: registry.k8s.io/pause:3.10.1
            volumeMounts: [{name: scratch-data, mountPath: /controller}, {name: shm, mountPath: /dev/shm}]
  - apiVersion: v1
    kind: PodTemplate
    metadata: {name: pg-2, labels: {operator: cnpg}}
    template:
      metadata: *instance
      spec:
        terminationGracePeriodSeconds: 1
        nodeSelector: {kubernetes.io/hostname: w2}
        volumes: *scratch
        containers: *postgres
---
# A StatefulSet on local volumes. Each pod adds a line to a file on its volume when it starts.
apiVersion: v1
kind: PersistentVolume
metadata: {name: queue-w1}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
  local: {path: /data/queue}
  claimRef: {namespace: default, name: data-queue-0}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [w1]}]}]}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: queue-w2}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
  local: {path: /data/queue}
  claimRef: {namespace: default, name: data-queue-1}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [w2]}]}]}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: queue}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: queue}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: queue}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: queue}}
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}]
  template:
    metadata: {labels: {app: queue}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: lab.test/busybox:1
          command: [sh, -c, 'hostname >>/data/starts; trap exit TERM; sleep 2147483647 & wait']
          volumeMounts: [{name: data, mountPath: /data}]
---
# The set-up deletes this pod, and whatever would remove its finalizer is long gone.
apiVersion: v1
kind: Pod
metadata: {name: stuck, labels: {app: stuck}, finalizers: [example.com/export]}
spec:
  terminationGracePeriodSeconds: 1
  containers: [{name: main, image: "registry.k8s.io/pause:3.10.1"}]
---
# The set-up deletes this namespace, which its pod's finalizer keeps terminating. It refuses every eviction.
apiVersion: v1
kind: Namespace
metadata: {name: retired}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: legacy, namespace: retired}
spec:
  selector: {matchLabels: {app: legacy}}
  template:
    metadata: {labels: {app: legacy}, finalizers: [example.com/deregister]}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: "registry.k8s.io/pause:3.10.1"}]
