# A standing cluster for `tilewright submit`: a stable head, and spot GPU workers while there is work.
# The node labels are GKE's. See docs/reference/deployment.md.
#
# Put your image's name at `image:`. Then:
#
#   kubectl create serviceaccount tilewright-head      # give both access to your buckets
#   kubectl create serviceaccount tilewright-worker
#   kubectl apply -f deploy/kuberay/cluster.yaml
#   kubectl port-forward service/tilewright-head-svc 8265 &
#   export RAY_AUTH_TOKEN=$(kubectl get secret tilewright -o jsonpath='{.data.auth_token}' | base64 -d)
#   tilewright submit --server http://localhost:8265 gs://my-bucket/raw.zarr gs://my-bucket/smooth.zarr \
#     gaussian sigma=2 --device gpu --workers 16
#
# Give --device gpu, since the cluster has no GPU until a job asks for one. --preemption is not needed. If the head is
# lost, submit the job again. For stores on a file system, mount one ReadWriteMany volume at the same path in the head
# and the workers.
#
# Outside GKE, change the label in the workers' selector and toleration, and in the head's affinity:
#
#   Service                   Workers select                                The head's expression
#   EKS, managed node groups  eks.amazonaws.com/capacityType: SPOT          NotIn [SPOT]
#   EKS, Karpenter            karpenter.sh/capacity-type: spot              NotIn [spot]
#   AKS                       kubernetes.azure.com/scalesetpriority: spot   NotIn [spot]
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tilewright
spec:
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
        affinity:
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
