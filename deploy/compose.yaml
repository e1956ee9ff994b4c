# The server and four workers on one machine. docs/deployment.md says how to make the keys.
name: gradward

x-hardened: &hardened
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      PYTHON_DIGEST: ${PYTHON_DIGEST:?the base image's digest, as docs/deployment.md explains}
  user: "10001:10001"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:size=256m,mode=1777"]
  cpus: 1
  mem_limit: 2g
  pids_limit: 512
  environment:
    OMP_NUM_THREADS: "1"

x-worker: &worker
  <<: *hardened
  command: [python, -m, worker, "gradward-server:7420", /run/secrets/credentials]
  restart: on-failure:6
  shm_size: 1g  # For a DataLoader's processes.
  depends_on:
    gradward-server: {condition: service_healthy}
  # A connection to port 7420 (1CFC) is open (01). One that works or waits for a quorum has it; one that hangs loses it.
  healthcheck:
    test: [CMD, grep, -qs, ":1CFC 01 ", /proc/net/tcp, /proc/net/tcp6]
    interval: 10s
    retries: 420

services:
  gradward-server:
    <<: *hardened
    restart: on-failure:20
    stop_grace_period: 5m  # To finish the step and save a checkpoint.
    networks: [alder, birch, cedar, elm, admin]
    volumes: ["run:/var/lib/gradward"]
    configs: [{source: job, target: /etc/gradward/job.toml}]
    secrets:
      - {source: hub, target: /run/secrets/credentials}
      - {source: signing, target: /run/secrets/signing/job.key}

  alder:
    <<: *worker
    networks: [alder]
    secrets: [{source: alder, target: /run/secrets/credentials}]

  birch:
    <<: *worker
    networks: [birch]
    secrets: [{source: birch, target: /run/secrets/credentials}]

  cedar:
    <<: *worker
    networks: [cedar]
    secrets: [{source: cedar, target: /run/secrets/credentials}]

  elm:
    <<: *worker
    networks: [elm]
    secrets: [{source: elm, target: /run/secrets/credentials}]

  # docker compose run --rm admin status
  admin:
    <<: *hardened
    profiles: [admin]
    entrypoint: [gradward, admin]
    command: [status]
    healthcheck: {disable: true}
    environment:
      GRADWARD_SERVER: gradward-server:7420
      GRADWARD_CREDENTIALS: /run/secrets/credentials
    networks: [admin]
    secrets: [{source: ops, target: /run/secrets/credentials}]

# One network for each, with no way out: a worker reaches the server, and no other worker.
networks:
  alder: {internal: true}
  birch: {internal: true}
  cedar: {internal: true}
  elm: {internal: true}
  admin: {internal: true}

volumes:
  run: {}

configs:
  job: {file: job.toml}

# Whole folders, since a single mounted file would never show a renewal or a new revocation list.
secrets:
  signing: {file: "${KEYS:?the folder with the keys}/job.key"}
  hub: {file: "${KEYS:?}/hub"}
  ops: {file: "${KEYS:?}/ops"}
  alder: {file: "${KEYS:?}/alder"}
  birch: {file: "${KEYS:?}/birch"}
  cedar: {file: "${KEYS:?}/cedar"}
  elm: {file: "${KEYS:?}/elm"}
