# For `ray up`: an on-demand head on EC2, and spot GPU workers while there is work. See docs/reference/deployment.md.
#
# First fill in:
#
#   docker.image       Your image. For a private registry, log in under `initialization_commands`.
#   region             Your buckets' region, also in availability_zone and AWS_REGION. Traffic to another is billed.
#   ImageId            An AMI of that region. Ray's default is too old.
#   tilewright-worker  An instance profile that can read and write your buckets.
#   tilewright-head    One that can also manage EC2 instances, and pass the workers' role.
#
# Then:
#
#   pip install boto3
#   ray up deploy/aws-spot.yaml               # uses the token in ~/.ray/auth_token, or makes one
#   ray dashboard deploy/aws-spot.yaml &      # an SSH tunnel to the job server; the job goes on without it
#   tilewright submit --server http://localhost:8265 s3://my-bucket/raw.zarr s3://my-bucket/smooth.zarr \
#     gaussian sigma=2 --device gpu --workers 16 --preemption aws
#   ray down deploy/aws-spot.yaml             # once `tilewright jobs` shows that it has ended
#
# For GCP or Azure, replace `provider` and each `node_config`, and give --preemption gcp or azure.
cluster_name: tilewright
auth_mode: token
max_workers: 16
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/tilewright:0.1.0
  container_name: tilewright
  run_options:
    - --user=root  # The launcher's files belong to the machine's user.
    - --ulimit=nofile=65536:65536
    - --env=AWS_REGION=us-west-2  # As `provider.region`. A bucket elsewhere is found through it.
  worker_run_options: ["--gpus=all"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs drivers, and no tiles.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &ami ami-REPLACE  # Ubuntu with Docker, NVIDIA's driver and its container toolkit.
      IamInstanceProfile: {Name: tilewright-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  spot-gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: tilewright-worker}
      BlockDeviceMappings: *disk

# The image has everything. Left out, these would default to installing another Ray.
setup_commands: []
head_setup_commands: []

# `ray stop` reaches only this cluster's container. The job server listens on loopback, for `ray dashboard` to tunnel to.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=268435456
