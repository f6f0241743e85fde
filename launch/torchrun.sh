#!/bin/sh
# Start ranks on this machine with torchrun:  launch/torchrun.sh 4 -m distgemm run
# With --standalone, torchrun's own store would listen on every interface; here rank 0 hosts one on loopback.
ranks=${1:?usage: torchrun.sh RANKS (SCRIPT | -m MODULE) [ARGUMENT...]}
shift
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --nproc-per-node "$ranks" --local-addr 127.0.0.1 \
    --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint "$(mktemp)" "$@"
