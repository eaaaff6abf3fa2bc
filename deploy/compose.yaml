# Three nodes, a mock vendor that is licensed for 50 calls, and pods that each want 30. It has no authentication.
#
#   docker compose -f deploy/compose.yaml up --scale pod=2      # then watch http://127.0.0.1:7401
#   docker compose -f deploy/compose.yaml up --scale pod=10 --detach --no-recreate

x-fleetcap: &fleetcap
  image: ${FLEETCAP_IMAGE:-fleetcap}
  # node1 builds it for them all, since some engines refuse to build one tag several times at once.
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  environment:
    FLEETCAP_SERVER: node1:7400,node2:7400,node3:7400
    FLEETCAP_SERVE_PEER: 1=node1:7400,2=node2:7400,3=node3:7400
    FLEETCAP_SERVE_LISTEN: 0.0.0.0:7400
    FLEETCAP_SERVE_HTTP_LISTEN: 0.0.0.0:7401
    FLEETCAP_SERVE_ALLOW_UNAUTHENTICATED: "true"

services:
  node1:
    <<: *fleetcap
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: serve --node-id 1
    volumes: ["node1:/data"]
    ports: ["127.0.0.1:${FLEETCAP_COMPOSE_GRPC:-7400}:7400", "127.0.0.1:${FLEETCAP_COMPOSE_HTTP:-7401}:7401"]
  node2:
    <<: *fleetcap
    command: serve --node-id 2
    volumes: ["node2:/data"]
    depends_on: [node1]
  node3:
    <<: *fleetcap
    command: serve --node-id 3
    volumes: ["node3:/data"]
    depends_on: [node1]

  set-limit:
    <<: *fleetcap
    command: limit set fraud-vendor --max-concurrent 50
    restart: on-failure
    depends_on: [node1, node2, node3]

  # It counts calls for itself, and logs its peak.
  vendor:
    <<: *fleetcap
    command: demo-vendor 0.0.0.0:9000
    depends_on: [node1]

  pod:
    <<: *fleetcap
    command: demo-pod --server node1:7400,node2:7400,node3:7400 --limit fraud-vendor --vendor vendor:9000 --workers 30 --call-ms 200
    # It stops at the end of its input.
    stdin_open: true
    depends_on: [vendor]

volumes:
  node1:
  node2:
  node3:
