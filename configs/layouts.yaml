# The layouts of scripts/smoke_test.py. Each is also a valid `parallel` section of a train config.
one-rank: {}
ep2: {ep: 2}
ep2-packed: {ep: 2, packed: true, recompute: selective}
tp2: {tp: 2}
tp2-etp2: {tp: 2, etp: 2}
cp2: {cp: 2, ep: 2}
cp2-packed: {cp: 2, packed: true}
pp2-uneven: {pp: 2, first_stage_layers: 1, recompute: full}
pp2-vpp2-ep2: {pp: 2, vpp: 2, ep: 2}
everything: {tp: 2, pp: 2, vpp: 2, cp: 2, ep: 2, packed: true, recompute: full}
