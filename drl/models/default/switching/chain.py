"""A hidden Markov model of a log, with linear heads."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.mixture.next_code import CodeTargets, NextCodeModel
from drl.models.default.paths import StratumPaths, sum_over_paths
from drl.models.default.switching.steps import ChainSteps, HeadInputs
from drl.models.inputs.steps import Ragged
from drl.networks import of_cell

_LEAST_STAY = 0.25  # a stratum that is drawn anew at each step cannot be told from noise
_OWN_RIDGE, _TOKEN_RIDGE = 10.0, 0.05  # prior precisions: of a stratum's own slopes, and of all else


class LinearHead(nn.Module):
    """yᵤ = (1 + gainᵤ) · unadjusted + shared · weights + own · own_weightsᵤ + biasesᵤ."""

    def __init__(self, inputs: HeadInputs, basis) -> None:
        super().__init__()
        self.basis=basis; n_strata=basis.shape[1]
        zeros, n_outputs = inputs.shared.new_zeros, inputs.unadjusted.shape[1]
        self.weights = nn.Parameter(zeros(inputs.shared.shape[1], n_outputs))
        self.gains = nn.Parameter(zeros(n_strata, 1))
        self.biases = nn.Parameter(zeros(n_strata, n_outputs))
        self.own_weights = nn.Parameter(zeros(n_strata, n_outputs, inputs.own.shape[1]))

    def forward(self, inputs: HeadInputs) -> Tensor:
        """(strata, outputs, rows)"""
        shared = self.weights.T @ inputs.shared.T
        B=self.basis
        outputs = (1 + (B@self.gains)[..., None]) * inputs.unadjusted.T.contiguous() + shared + (B@self.biases)[..., None]
        return outputs + torch.tensordot(B,self.own_weights,1) @ inputs.own.T

    def penalty(self) -> Tensor:
        own = sum(torch.tensordot(self.basis-self.basis.mean(0),p,1).square().sum() for p in (self.gains, self.own_weights))
        return _OWN_RIDGE * own / 2

    def take(self, other, strata):
        self.weights.data = other.weights.data.clone()
        for n in ("gains", "biases", "own_weights"):
            getattr(self, n).data = torch.tensordot(torch.linalg.pinv(self.basis)@other.basis[strata], getattr(other, n).data,1)


class Chain(nn.Module):
    def __init__(self, steps, bin_values, next_code, n_strata, switching=True, free=False):
        super().__init__()
        self.graded=n_strata>=7
        v=self.v=torch.linspace(-2.5,2.5,n_strata)
        basis=torch.stack([v*0+1,v,(v*v-1)/3],1) if self.graded else torch.eye(n_strata)
        self.ar=nn.Parameter(torch.tensor([.85,-.6]))
        self.K, self.switching, self.next_code, self.bin_values, self.free = n_strata, switching, next_code, bin_values, free
        self.heads = nn.ModuleDict({n: LinearHead(getattr(steps, n), basis) for n in ("first", "action", "reward", "ending", "next_code")})
        res=steps.rewards-steps.reward.unadjusted[:,0]
        self.bin_logits=nn.Parameter(torch.tensor([-1.,0,-1]))
        self.bend=nn.Parameter(res.quantile(torch.tensor([.05,.5,.95]))*.6)
        self.ls=nn.Parameter(torch.full((3,),-.2))
        self.links = nn.Parameter(torch.zeros(next_code.n_targets, next_code.n_targets))
        self.switch_logits = nn.Parameter(torch.eye(n_strata) * (1.5+torch.tensor(n_strata).log()) / 3)
        self.ends = bool(steps.ended.any())

    @property
    def switches(self):
        eye = torch.eye(self.K)
        if not self.switching: return eye
        if self.graded: return (-((self.v-self.ar[0]*self.v[:,None])/self.ar[1].exp())**2/2).clamp(min=-25).softmax(1)
        return _LEAST_STAY * eye + (1 - _LEAST_STAY) * (3*self.switch_logits).softmax(1)

    def terms(self, steps):
        h = self.heads
        beh = h["action"](steps.action).log_softmax(1)
        act = beh.gather(1, steps.cells.expand(self.K,1,-1))[:,0]
        out=h["reward"](steps.reward); shift,tilt=out[:,:1],out[:,1:]
        sc=(self.ls.exp()+0.15)[:,None]
        lw=torch.addcmul(self.bin_logits[:,None],tilt,torch.tensor([[-1.],[0],[1]])).log_softmax(1)
        z=(steps.rewards-shift-self.bend[:,None])/sc
        rew=(lw-sc.log()-z.square()/2).clamp(min=-60).logsumexp(1)
        if self.ends:
            rew = rew + nn.functional.logsigmoid(h["ending"](steps.ending)[:,0] * (2*steps.ended-1))
        nxt = self.next_code.log_likelihood(h["next_code"](steps.next_code).permute(2,0,1), self.links, CodeTargets(steps.targets, steps.seen))
        return act.T, rew.T, nxt

    def log_first(self, steps, index):
        return self.heads["first"](HeadInputs._make(x[index.first] for x in steps.first))[:,0].T.sub(self.v**2/2*self.graded).log_softmax(1)

    @torch.no_grad()
    def paths(self, steps, index):
        return sum_over_paths(self.log_first(steps,index).exp(), self.switches, sum(self.terms(steps)), index)

    @torch.no_grad()
    def scores(self, steps, index):
        a, r, x = self.terms(steps)
        p = sum_over_paths(self.log_first(steps,index).exp(), self.switches, a+r+x, index)
        b = p.beliefs.log()
        A, AR = (b+a).logsumexp(1), (b+a+r).logsumexp(1)
        return index.total(torch.stack([A, AR-A, p.log_evidence-AR],1))

    def fit(self, steps, index, iters):
        opt = torch.optim.LBFGS(self.parameters(), max_iter=iters, history_size=20, line_search_fn="strong_wolfe", tolerance_change=3e-6)
        n = len(index.owner); self.evals=0
        def closure():
            opt.zero_grad(); self.evals+=1
            ls, lf, sw = sum(self.terms(steps)), self.log_first(steps,index), self.switches
            p = sum_over_paths(lf.exp(), sw, ls, index)
            pen = sum(h.penalty() for h in self.heads.values()) + _TOKEN_RIDGE/2*sum(q.square().sum() for q in self.parameters())
            q = (p.posterior*ls).sum() + (p.posterior[index.first]*lf).sum()
            if self.switching: q = q + (p.switch_counts*sw.log()).sum()
            ((pen-q)/n).backward()
            return (pen.detach()-p.log_evidence.double().sum())/n
        opt.step(closure)
        return self

    def grown(self, steps, K, draws, switching=True, noise=0.3):
        o = Chain(steps, self.bin_values, self.next_code, K, switching, self.free)
        strata = torch.arange(K) % self.K if K<7 else torch.arange(K)*self.K//K
        for n,h in o.heads.items():
            h.take(self.heads[n], strata)
            if K>self.K and K<7 and n!="first": h.biases.data += noise*draws.normal(h.biases.shape)*(0.3 if n=="next_code" else 1)
        for n in ("bin_logits","bend","links","ls"): getattr(o,n).data = getattr(self,n).data.clone()
        return o
