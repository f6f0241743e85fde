#!/bin/sh
# Start ranks with MPICH or Open MPI:  launch/mpirun.sh 4 -m distgemm run
# MPIRUN selects the launcher and its options:  MPIRUN="mpirun.openmpi --oversubscribe" launch/mpirun.sh ...
# With -m mpi4py, a rank that calls sys.exit(1) aborts the job instead of waiting for its peers.
ranks=${1:?usage: mpirun.sh RANKS (SCRIPT | -m MODULE) [ARGUMENT...]}
shift
exec ${MPIRUN:-mpirun} -n "$ranks" python -m mpi4py "$@"
