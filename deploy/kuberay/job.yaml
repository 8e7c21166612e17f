# One job on a cluster of its own: a stable head, and spot GPU workers. It is deleted when the job ends.
# The node labels are GKE's. See docs/reference/deployment.md.
#
# Set up the image, the service accounts and the labels as cluster.yaml says, and write your command at `entrypoint:`.
# Tasks of your own must be in the image, as package.module:name. Then:
#
#   kubectl apply -f deploy/kuberay/job.yaml
#   kubectl logs --follow job/tilewright-smooth
#
# KubeRay takes every exit status but 0 for a failure, and resumes the job on a new cluster. To stop it, delete it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tilewright-smooth
spec:
  entrypoint: >-
    tilewright run gs://my-bucket/raw.zarr gs://my-bucket/smooth.zarr gaussian sigma=2
    --address auto --device gpu --workers 16
  backoffLimit: 3  # If the head is lost, a new cluster resumes the job.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # It runs drivers, and no tiles.
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          serviceAccountName: tilewright-head
          affinity: &stable
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: cloud.google.com/gke-spot, operator: DoesNotExist}
          containers:
            - name: head
              image: &image registry.example.com/tilewright:0.1.0
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
    workerGroupSpecs:
      - groupName: spot-gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams:
          object-store-memory: "268435456"  # No array data passes through it.
        template:
          spec:
            serviceAccountName: tilewright-worker
            terminationGracePeriodSeconds: 30  # On SIGTERM Ray drains the node, and its worker commits.
            nodeSelector:
              cloud.google.com/gke-spot: "true"
            tolerations:
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {memory: 24Gi, nvidia.com/gpu: 1}
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      affinity: *stable
      containers:
        - name: submitter
          image: *image
          resources:
            requests: {cpu: 500m, memory: 512Mi}
