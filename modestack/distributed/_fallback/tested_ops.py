"""The operators whose sharding rules in DTensor `on_mesh` relies on.

DTensor has rules for more, but some give wrong values on uneven shards without any error. So a
rule is used only once the OpInfo sweep has compared it with one process, and an operator that is
not listed here is decomposed or gathered, which is right whatever it does.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result depends only on the same element of each (broadcast) operand. These
# are in addition to the operators that torch tags as pointwise.
ELEMENTWISE = _names("""
    _masked_scale _prelu_kernel _prelu_kernel_backward _standard_gamma _to_copy bernoulli binomial
    cauchy complex copy elu_backward empty_like exponential fill floor_divide full_like geometric
    hardshrink_backward hardsigmoid_backward hardswish hardswish_backward hardtanh_backward
    leaky_relu_backward log_normal masked_fill mish_backward native_dropout normal ones_like
    poisson polar rand_like randint_like randn_like random rrelu_with_noise
    rrelu_with_noise_backward softplus_backward softshrink_backward uniform zero zeros_like
""")

# The first dim of every operand and result is a batch, whose samples do not affect each other.
BY_SAMPLE = _names("""
    grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
""")

TESTED = _names("""
    _conj _fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex
    _linalg_svd _log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data _unsafe_view addmm alias amax amin argmax argmin baddbmm bmm bucketize
    cat cholesky_inverse cholesky_solve constant_pad_nd cummax cummin cumprod cumsum diag_embed
    diagonal diagonal_copy diagonal_scatter dot embedding embedding_dense_backward expand
    expand_copy flip gather grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d
    grid_sampler_3d_backward histc index index_fill index_put index_reduce index_select kthvalue
    linalg_cholesky_ex linalg_cross linalg_eig linalg_householder_product linalg_inv_ex
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular linalg_vector_norm
    logcumsumexp logsumexp lu_unpack max median min mm mode nanmedian nansum new_empty
    new_empty_strided new_full new_ones new_zeros permute prod repeat roll scatter scatter_add
    select select_backward select_scatter slice slice_backward slice_scatter sort split
    split_with_sizes split_with_sizes_copy squeeze stack std sum t topk transpose tril triu unbind
    unsqueeze var var_mean view view_as_complex view_as_real
""")

# Optimizers' operators: each applies one other operator to every tensor of a list.
FOR_EACH = ("_foreach_", "_fused_adam")
