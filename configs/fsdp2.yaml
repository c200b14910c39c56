# Weights, gradients and optimiser state sharded over the GPUs. Pass --num_processes N for their number.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # model/ is written whole.
  fsdp_cpu_ram_efficient_loading: false  # Every process probes its own weights, from the host, first.
  fsdp_activation_checkpointing: false  # Use --set trl.gradient_checkpointing=true.
  fsdp_offload_params: false
