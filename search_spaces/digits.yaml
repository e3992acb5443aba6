# A minute's demo: digits 0-4 against 5-7 as outliers, with 8 and 9 unseen. No download.
name: digits
data:
  in_distribution: {source: digits, classes: [0, 1, 2, 3, 4], name: digits-0-4}
  outliers: {source: digits, classes: [5, 6, 7], name: digits-5-7}
  test_ood:
    - {source: digits, classes: [5, 6, 7], name: digits-5-7}
    - {source: digits, classes: [8, 9], name: digits-8-9}
  validation_fraction: 0.25
model: {name: wrn-10-1, dropout: 0.1}
# A mirrored digit is not that digit.
training: {epochs: 12, batch_size: 64, lr: 0.1, mirror: false}
search: {trials: 12}
detectors: all
objectives:
  cross_entropy: {}
  ce_l1: {}
  contreg: {}
  contrank: {}
