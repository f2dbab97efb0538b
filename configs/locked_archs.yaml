# The architectures of "Crosscoding Through Time", appendix A.
#   family    the class in tempbench.dictionaries; its config has the other defaults
#   fixed     what makes it this architecture; it cannot be set
#   defaults  what it uses unless told otherwise; `toy` replaces these on synthetic data
# Unless listed here, k_pos is 20 and d_sae is 8 times the model's width (40 on synthetic data).

topk:
  label: TopK SAE
  family: crosscoder
  fixed: {window: 1, n_layers: 1, plain: false}
  defaults: {subtract_bias: true}

stacked:
  label: Stacked SAE
  family: stacked
  fixed: {n_layers: 1, plain: false}
  defaults: {window: 5}

tsae:
  label: T-SAE
  family: tsae
  fixed: {window: 1, n_layers: 1, plain: false}

tfa:
  label: TFA
  family: tfa
  fixed: {window: 1, n_layers: 1}
  defaults: {batch_size: 32}

tfa-pos:
  label: TFA-pos
  family: tfa
  fixed: {window: 1, n_layers: 1, positions: true}
  defaults: {batch_size: 32}

mlc:
  label: MLC
  family: crosscoder
  fixed: {window: 1, plain: false}
  defaults: {n_layers: 5}

txc-base:
  label: TXC-base
  family: crosscoder
  fixed: {n_layers: 1, plain: false}
  defaults: {window: 5}

txc-pro:
  label: TXC-pro
  family: txc-pro
  fixed: {n_layers: 1, plain: false}
  defaults: {window: 10}
  toy: {groups: [1.0], high_fraction: 1.0}

sae-arditi:
  label: SAE-arditi
  family: crosscoder
  fixed: {window: 1, n_layers: 1, plain: true, aux_weight: 0, aux_k: null}
  defaults: {subtract_bias: true, d_sae: 32768, k_pos: 128}
  toy: {d_sae: 40, k_pos: 20}
