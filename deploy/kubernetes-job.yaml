# Spot pods that join to do one job, with no head and no operator. See docs/reference/deployment.md.
#
# Write your image, your command and your Kueue queue below. The node labels are GKE's, and kuberay/cluster.yaml lists
# those of other services. Then:
#
#   kubectl create serviceaccount tilewright-worker      # give it access to your buckets
#   openssl rand -hex 32 | kubectl create secret generic tilewright-token --from-file=token=/dev/stdin
#   kubectl apply -f deploy/kubernetes-job.yaml
#
# To stop the Job, delete it.
apiVersion: batch/v1
kind: Job
metadata:
  name: tilewright-smooth
  labels:
    kueue.x-k8s.io/queue-name: gpus  # Your LocalQueue. Without Kueue it does nothing.
  annotations:
    kueue.x-k8s.io/job-min-parallelism: "1"  # Kueue may admit it with fewer pods.
spec:
  parallelism: 16  # With no `completions`, no pod is replaced once one has seen the output complete.
  backoffLimit: 32  # Of pods that end in any other way. After a failure or a pause, each new one does at once.
  podFailurePolicy:
    rules:
      - action: Ignore  # A preempted pod is always replaced.
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: tilewright-worker
      terminationGracePeriodSeconds: 15
      nodeSelector:
        cloud.google.com/gke-spot: "true"
      tolerations:
        - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: copy
          image: registry.example.com/tilewright:0.1.0
          # With no shell around it, so that it gets SIGTERM.
          command: [tilewright, run, gs://my-bucket/raw.zarr, gs://my-bucket/smooth.zarr, gaussian, sigma=2]
          args: [--join, --device=gpu, --grace=10]
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: tilewright-token, key: token}
            - name: TILEWRIGHT_BATCH  # So that a pause holds for the pods that replace these.
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
          resources:
            requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
