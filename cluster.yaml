# A Ray cluster on AWS: a CPU head with MLflow, and spot GPU workers that scale from zero.
# From the repository root: ray up cluster.yaml. See docs/clusters.md.
cluster_name: ood-tuner
max_workers: 8
idle_timeout_minutes: 5
# `ray up` copies this machine's ~/.ray/auth_token to every node.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  # `ray down` then stops the head, whose disk has the results, instead of deleting it.
  cache_stopped_nodes: true
  # Ray's own security group lets in SSH and the cluster's nodes, and nothing else.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # No trial runs here.
    resources: {CPU: 0}
    # Changing this makes `ray up` launch a new, empty head. See docs/clusters.md first.
    node_config:
      InstanceType: m6i.2xlarge
      # Ubuntu 24.04 with NVIDIA's driver. Ray's default image is too old for this torch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, DeleteOnTermination: false}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6e.xlarge
      # The head's role cannot resolve this alias, so its setup replaces it with the head's image.
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}

file_mounts:
  ~/ood-tuner/.python-version: .python-version
  ~/ood-tuner/pyproject.toml: pyproject.toml
  ~/ood-tuner/README.md: README.md
  ~/ood-tuner/objectives: objectives
  ~/ood-tuner/search_spaces: search_spaces
  ~/ood-tuner/tuner: tuner
rsync_exclude: ["**/__pycache__"]

# Written by the head's setup, and copied to each worker before its own.
cluster_synced_files: [~/head-versions]

setup_commands:
  # At first boot, cloud-init and unattended upgrades hold apt's locks. `apt-get update` does not
  # wait for them. cloud-init also exits with an error after mere warnings.
  - sudo cloud-init status --wait || true
  - for attempt in $(seq 60); do sudo apt-get update -q && exit; sleep 10; done; exit 1
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -yq python3-venv nfs-common
  # Ubuntu 24.04 has Python 3.12, so uv downloads the required version.
  - python3 -m venv ~/uv && ~/uv/bin/pip install --quiet uv==0.14.0
  - grep -q venv/bin ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc
  - sudo install -d -o ubuntu /mnt/checkpoints

head_setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -yq nfs-kernel-server psmisc
  # A restarted head keeps ~/venv, unless it has another Python version.
  - >-
    ~/venv/bin/python --version 2>/dev/null | grep -qF "Python $(cat ~/ood-tuner/.python-version)." ||
    ~/uv/bin/uv venv --clear --seed --managed-python --python "$(cat ~/ood-tuner/.python-version)" ~/venv
  - >-
    ~/venv/bin/pip install --quiet "$HOME/ood-tuner[cluster]"
    ray==2.61.0 torch==2.16.0 torchvision==0.29.2 optuna==5.1.0 mlflow==3.19.0
  # Workers unpickle the head's objects, so they install exactly its Python and its packages.
  - >-
    mkdir -p ~/head-versions &&
    ~/venv/bin/python -c 'import platform; print(platform.python_version())' > ~/head-versions/python &&
    ~/venv/bin/pip freeze --exclude ood-tuner > ~/head-versions/requirements.txt
  # Resolves the workers' image, and exports the checkpoints to their subnets. It runs again at
  # the start, since `ray up` has options that skip either list, and rewrites its config each time.
  - &configure_head >-
    ~/venv/bin/python -P -m tuner.jobs.aws_head ~/ray_bootstrap_config.yaml ~/nfs-exports &&
    sudo cp ~/nfs-exports /etc/exports && sudo exportfs -ra

worker_setup_commands:
  - ~/uv/bin/uv venv --clear --seed --managed-python --python "$(cat ~/head-versions/python)" ~/venv
  - ~/venv/bin/pip install --quiet --no-deps -r ~/head-versions/requirements.txt ~/ood-tuner

head_start_ray_commands:
  - ray stop
  - *configure_head
  # A forwarded port is open to every user of the laptop, so MLflow requires Ray's token too.
  # A running server is replaced, since the token or the version may have changed.
  - while fuser --silent --kill -TERM 5000/tcp; do sleep 2; done
  - >-
    MLFLOW_TRACKING_TOKEN=$(cat ~/.ray/auth_token) setsid -f
    nohup python -P -m tuner.tracking.server ~/mlflow --port 5000 > ~/mlflow.log 2>&1
  - >-
    curl -sf --retry 60 --retry-delay 2 --retry-all-errors 127.0.0.1:5000/health ||
    { cat ~/mlflow.log; exit 1; }
  - >-
    ulimit -n 65536;
    MLFLOW_TRACKING_URI=http://127.0.0.1:5000 MLFLOW_TRACKING_TOKEN=$(cat ~/.ray/auth_token)
    OOD_TUNER_CHECKPOINTS=/mnt/checkpoints
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  # Without lookupcache=none, a file that another node has just written can seem to be missing.
  - >-
    mountpoint -q /mnt/checkpoints ||
    sudo mount -t nfs4 -o lookupcache=none $RAY_HEAD_IP:/mnt/checkpoints /mnt/checkpoints
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
