"""Operations that train on a CPU through the native kernels, forward and backward."""
