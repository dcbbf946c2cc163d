# A Ray cluster on machines that you can reach by SSH. Fill in the addresses and the user, then:
#   ray up cluster.yaml
#   ray submit cluster.yaml runner/submit.py configs/adult-encrypted.yaml
# Each machine needs rsync, and any Python 3 with venv. See docs/cluster.md.
cluster_name: fairveil

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_WORKER_ADDRESS, SECOND_WORKER_ADDRESS]

auth:
  ssh_user: USER
  # Ray copies this key to the head, which starts the workers with it. Make one for the purpose.
  ssh_private_key: ~/.ssh/fairveil

# These go to every node, so they must never hold keys, data or results.
file_mounts:
  ~/fairveil-source/fairveil: fairveil
  ~/fairveil-source/runner: runner
  ~/fairveil-source/tasks: tasks
  ~/fairveil-source/models: models
  ~/fairveil-source/pyproject.toml: pyproject.toml
  ~/fairveil-source/setup.py: setup.py
  ~/fairveil-source/.python-version: .python-version
  ~/fairveil-source/README.md: README.md
  ~/fairveil/configs: configs
# configs/.only-yaml keeps back a table that lies beside its study.
rsync_filter: [.only-yaml]
rsync_exclude: ["+ /.only-yaml", "+ /*.yaml", __pycache__]

setup_commands:
  # uv finds or downloads the interpreter that .python-version names.
  - >-
    version=$(cat ~/fairveil-source/.python-version);
    ~/fairveil-venv/bin/python --version 2>&1 | grep -qF "Python $version." ||
    { python3 -m venv ~/fairveil-uv && ~/fairveil-uv/bin/pip install --quiet uv &&
    ~/fairveil-uv/bin/uv venv --quiet --clear --seed --python $version ~/fairveil-venv; }
  - rm -rf ~/fairveil-source/build && ~/fairveil-venv/bin/python -m pip install --quiet ~/fairveil-source
  # Each of Ray's commands is a new shell. `ray up` makes the token and hands it to the nodes.
  - >-
    printf '%s\n' '. ~/fairveil-venv/bin/activate' 'export RAY_AUTH_MODE=token'
    'export RAY_USE_TLS=1 RAY_TLS_CA_CERT=~/.fairveil-tls/ca.crt'
    'export RAY_TLS_SERVER_CERT=~/.fairveil-tls/node.crt RAY_TLS_SERVER_KEY=~/.fairveil-tls/node.key'
    'export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=' > ~/.fairveil-env
  - grep -qs fairveil-env ~/.bashrc || echo '. ~/.fairveil-env' >> ~/.bashrc

# Each node derives its TLS certificate from the token. Its address is the one that SSH came in on.
head_start_ray_commands:
  - ray stop --force
  - python -P -m fairveil.runner.cluster.tls
  # With these machines, the newer autoscaler takes the head for a worker and leaves one out.
  - >-
    RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop --force
  - python -P -m fairveil.runner.cluster.tls
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --disable-usage-stats
