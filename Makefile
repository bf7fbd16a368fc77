# Kubernetes programs are installed on first use; see docs/testing.md.

PROFILE ?= dev
E2E = cargo run --quiet --locked --profile $(PROFILE) --bin gpu-backfill-e2e --

.PHONY: help build test demo fill chaos sim bench generate bench-isolation test-cgroups

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build every binary
	cargo build --workspace --locked --profile $(PROFILE)

test: ## Run all tests; ARGS narrows them, as in ARGS='--test control_plane webhook'
	cargo build --workspace --all-targets --locked --profile $(PROFILE)
	cargo test --workspace --locked --profile $(PROFILE) $(ARGS)

demo: build ## Show backfill on a local control plane; STAY=1 keeps it up for kubectl
	@$(E2E) demo $(if $(STAY),--stay)

fill: build ## Fill a trace's cluster: NODES=FILE PODS=FILE [ARGS='--every 10']
	$(if $(and $(NODES),$(PODS)),,$(error Name the trace's files with NODES= and PODS=; docs/reference/benchmark-method.md says where to get them))
	@$(E2E) fill --nodes "$(NODES)" --pods "$(PODS)" $(ARGS)

chaos: build ## Churn 5,000 pods over 100 nodes through failures, and check the rule [ARGS='--seed 2']
	@$(E2E) chaos $(ARGS)

sim: PROFILE = release
sim: ## Run the engine through a million seeded pod events [ARGS='--seed 2 --replay']
	cargo build --workspace --locked --profile $(PROFILE) --bin gpu-backfill-sim
	@$(or $(CARGO_TARGET_DIR),target)/$(PROFILE:dev=debug)/gpu-backfill-sim $(ARGS)

bench: PROFILE = release
bench: build ## Measure, and judge every target: NODES=FILE PODS=FILE [AGAINST=CHECKOUT] [ARGS='--only churn']
	$(if $(and $(NODES),$(PODS)),,$(error Name the trace's files with NODES= and PODS=; docs/reference/benchmark-method.md says where to get them))
	$(if $(AGAINST),cd "$(AGAINST)" && cargo build --workspace --locked --profile $(PROFILE) --target-dir target --bin gpu-backfill-operator --bin kubectl-backfill)
	@$(E2E) bench --nodes "$(NODES)" --pods "$(PODS)" $(if $(AGAINST),--against "$(AGAINST)") $(ARGS)

bench-isolation: PROFILE = release
bench-isolation: build ## Measure what backfill costs GPU pods, with isolation and without; needs root [ARGS='--only borrowing']
	@$(E2E) isolation $(ARGS)

# An unoptimised plugin takes so much of the emulator that the kubelet is several times slower.
test-cgroups: PROFILE = release
test-cgroups: build ## Test the device plugin under qemu on cgroup v2 and with systemd; needs root
	cargo test --workspace --locked --profile $(PROFILE) --test node -- --ignored --test-threads=1 virtual_machine $(ARGS)

generate: ## Rewrite the generated files
	UPDATE_GENERATED=1 cargo test --workspace --locked --lib reference
	UPDATE_GENERATED=1 cargo test --workspace --locked --test decisions definition
	cargo build --workspace --locked
	UPDATE_GENERATED=1 cargo test --workspace --locked --test control_plane monitoring::reference

include release.mk
