"""Networks: layers built on the fused kernels, classifiers, and ensembles of hypotheses."""
