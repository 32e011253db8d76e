daos:
  mount_base: /daos/lab
groups:
  photos:
    description: Captioned photographs
    datasets:
      street: {path: street, samples: 8, shards: 4, weight: 3}
      aerial: {path: aerial, skip: true, skip_reason: being remade}
  documents:
    datasets:
      charts: {path: charts, proportion: 0.5}
presets:
  quick:
    groups: [photos, documents]
    weight_overrides: {charts: 2}
    proportion_overrides: {street: 0.25}
