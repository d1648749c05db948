"""What looks at programs and changes none: diff, inspection, verification and weights. Private."""
