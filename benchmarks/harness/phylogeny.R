# Compute Blomberg's K with phytools, and each trait's PGLS on the first trait with nlme and ape.
#
#   Rscript benchmarks/harness/phylogeny.R TREE MEANS.csv RESULTS.csv
#
# MEANS.csv has a column of tip names, followed by one column per trait.

paths <- commandArgs(trailingOnly = TRUE)
means <- read.csv(paths[2], row.names = 1)
tree <- ape::keep.tip(ape::read.tree(paths[1]), rownames(means))
means <- means[tree$tip.label, ]
depths <- diag(ape::vcv(tree))

analyse_trait <- function(trait) {
  data <- data.frame(tip = rownames(means), x = means[[1]], y = means[[trait]], depth = depths)
  tip_values <- setNames(data$y, data$tip)
  fit <- nlme::gls(
    y ~ x, data,
    correlation = ape::corBrownian(1, tree, form = ~tip), weights = nlme::varFixed(~depth)
  )
  slope <- summary(fit)$tTable["x", ]
  data.frame(
    trait = trait,
    K = as.numeric(phytools::phylosig(tree, tip_values)),
    slope = slope[["Value"]],
    F = slope[["t-value"]]^2,
    p = slope[["p-value"]],
    root = phytools::fastAnc(tree, tip_values)[[1]]
  )
}

results <- do.call(rbind, lapply(names(means)[-1], analyse_trait))
results$made_by <- paste(
  "phytools", packageVersion("phytools"), "ape", packageVersion("ape"), "nlme", packageVersion("nlme")
)
write.csv(results, paths[3], row.names = FALSE)
