"""The references of the methods section, keyed by the in-text citation that selects each."""

CITATIONS = {
    "Etheredge et al. 2020": "Etheredge RI, Schartl M, Jordan A (2020). Decontextualized learning "
    "for interpretable hierarchical representations of visual patterns. bioRxiv, "
    "doi:10.1101/2020.08.25.266593.",
    "Learned-Miller 2006": "Learned-Miller EG (2006). Data driven image models through continuous "
    "joint alignment. IEEE Transactions on Pattern Analysis and Machine Intelligence 28, 236–250.",
    "Zhao et al. 2017": "Zhao S, Song J, Ermon S (2017). Learning hierarchical features from deep "
    "generative models. International Conference on Machine Learning, 4091–4099.",
    "Chen et al. 2016": "Chen X, Duan Y, Houthooft R, Schulman J, Sutskever I, Abbeel P (2016). "
    "InfoGAN: interpretable representation learning by information maximizing generative "
    "adversarial nets. Advances in Neural Information Processing Systems, 2172–2180.",
    "Sauer et al. 2021": "Sauer A, Chitta K, Müller J, Geiger A (2021). Projected GANs converge "
    "faster. Advances in Neural Information Processing Systems, 17480–17492.",
    "following WDVec": "WDVec: Distance-based composable representations with neural networks. "
    "An anonymous manuscript under review.",
    "van der Maaten and Hinton 2008": "van der Maaten L, Hinton G (2008). Visualizing data using "
    "t-SNE. Journal of Machine Learning Research 9, 2579–2605.",
    "Sundararajan et al. 2017": "Sundararajan M, Taly A, Yan Q (2017). Axiomatic attribution for "
    "deep networks. International Conference on Machine Learning, 3319–3328.",
    "Nichols and Holmes 2002": "Nichols TE, Holmes AP (2002). Nonparametric permutation tests for "
    "functional neuroimaging: a primer with examples. Human Brain Mapping 15, 1–25.",
    "Finlayson et al. 2015": "Finlayson GD, Mackiewicz M, Hurlbert A (2015). Color correction "
    "using root-polynomial regression. IEEE Transactions on Image Processing 24, 1460–1470.",
    "Adams 2014": "Adams DC (2014). A generalized K statistic for estimating phylogenetic signal "
    "from shape and other high-dimensional multivariate data. Systematic Biology 63, 685–697.",
    "Adams and Collyer 2018": "Adams DC, Collyer ML (2018). Phylogenetic ANOVA: group-clade "
    "aggregation, biological challenges, and a refined permutation procedure. Evolution 72, "
    "1204–1215.",
    "Stayton 2015": "Stayton CT (2015). The definition, recognition, and interpretation of "
    "convergent evolution, and two new measures for quantifying and assessing the significance of "
    "convergence. Evolution 69, 2140–2153.",
    "Eastwood and Williams 2018": "Eastwood C, Williams CKI (2018). A framework for the "
    "quantitative evaluation of disentangled representations. International Conference on "
    "Learning Representations.",
    "Gretton et al. 2007": "Gretton A, Borgwardt K, Rasch M, Schölkopf B, Smola AJ (2007). A "
    "kernel method for the two-sample-problem. Advances in Neural Information Processing Systems, "
    "513–520.",
    "Jordan et al. 2024": "Jordan K, Jin Y, Boza V, You J, Cesista F, Newhouse L, Bernstein J "
    "(2024). Muon: an optimizer for hidden layers in neural networks. "
    "kellerjordan.github.io/posts/muon.",
    "Oquab et al. 2023": "Oquab M, Darcet T, Moutakanni T, et al. (2023). DINOv2: learning robust "
    "visual features without supervision. arXiv:2304.07193.",
    "Pillai 1955": "Pillai KCS (1955). Some new test criteria in multivariate analysis. Annals of "
    "Mathematical Statistics 26, 117–121.",
    "Freedman and Lane 1983": "Freedman D, Lane D (1983). A nonstochastic interpretation of "
    "reported significance levels. Journal of Business & Economic Statistics 1, 292–298.",
    "Holm 1979": "Holm S (1979). A simple sequentially rejective multiple test procedure. "
    "Scandinavian Journal of Statistics 6, 65–70.",
    "Westfall and Young 1993": "Westfall PH, Young SS (1993). Resampling-based multiple testing: "
    "examples and methods for p-value adjustment. Wiley, New York.",
    "Hedges 1981": "Hedges LV (1981). Distribution theory for Glass's estimator of effect size and "
    "related estimators. Journal of Educational Statistics 6, 107–128.",
    "Lessells and Boag 1987": "Lessells CM, Boag PT (1987). Unrepeatable repeatabilities: a common "
    "mistake. The Auk 104, 116–121.",
}
