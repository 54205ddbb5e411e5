"""Label-shift estimation, pseudo-labels and open-set rejection."""
