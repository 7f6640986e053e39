# Starts a Ray cluster, converts one checkpoint on it, and removes it. See docs/cluster.md.
# It needs the KubeRay operator, a secret `shardmill-storage` with the store's AWS_* variables,
# and this project's image, built with --build-arg PACKAGES='ray[default]==2.61.0'.
# Edit the image and the paths below, and run `kubectl apply -f deploy/kuberay/rayjob.yaml`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardmill-convert
spec:
  entrypoint: >-
    shardmill convert s3://my-bucket/run s3://my-bucket/run/universal --engine ray
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  backoffLimit: 2 # a second run resumes where the first stopped
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps tasks off the head
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray-head
              image: shardmill:ray
              envFrom:
                - secretRef:
                    name: shardmill-storage
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: workers
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels:
              app.kubernetes.io/name: shardmill-worker
          spec:
            # A machine's network card is the limit, so give each worker its own.
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: shardmill-worker
            containers:
              - name: ray-worker
                image: shardmill:ray
                envFrom:
                  - secretRef:
                      name: shardmill-storage
                resources:
                  requests: { cpu: "8", memory: 8Gi }
                  limits: { cpu: "8", memory: 8Gi }
