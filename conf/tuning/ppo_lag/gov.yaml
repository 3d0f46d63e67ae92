# Gov's costs are cheap to meet, so its multipliers are small and need gentle control.
proportional: 0.1
integral: 0.005
