"""Calls that are recorded or split, and their near misses, with all that they show.

python special_calls.py

Its output must be the same under `python` and under `--distribute`. Each call is made twice, on
fresh arrays. Those that are wrong print their errors.
"""

import hashlib
import warnings

import numpy as np
from scipy import special  # noqa: F401  (the calls use it)

N, R = 300_007, np.random.default_rng
# Each line has one call, or several with " | " between them.
CALLS = {
    "masks that load": """
        x[m] | x[run] | z[m] | f[m] | m[m] | j.astype('i2')[m] | A[M] | A[A[:,0]>0] | P[P[:,0]>0]
        T[T[:,0]>0] | x[m].sum() | z[run].sum() | P[P[:,1]>0].mean(0) | x[m]*y[m]+1 | x[m][::2]
        np.log(x[x>0])
    """,
    "masks that store": """
        z[m]=z[m]**2+x[m] | z[run]=z[run]**2+z[run] | x[m]+=1 | x[m]=0 | x[m]=x[m][::-1]
        x[1:][m[1:]]=x[:-1][m[1:]] | x[:-1][m[1:]]=x[1:][m[1:]]*2 | x[x>0]=np.sqrt(x[x>0])
        x[m]=y[m]; x[~m]=3 | u=x[m]; x[m]=u*2; m[:]=0; show(u) | m[m]=False | m[m]=run[m]
        P[P[:,0]>0]*=2 | P[P[:,0]>0]=1 | j[m]=x[m]*9 | j[m]=np.nan | x[m]=z[m] | x[m]=y | x[m[1:]]
        x[m]=y[:m.sum()] | x[m]=x[:m.sum()] | x=x[m] | u=x[m]; x+=1; show(u+x[m]) | x[m]=x[m]/0
        y=x*2; y[m]=y[m]+1; x=y[m]*1 | j[:4].copy()[m[:4]]=A*np.nan
        u=np.empty(2,object); u[0]=v=x*2; print(u[0] is v)
    """,
    "index arrays": """
        x[i] | t[j] | t[j]*x | t[j-9] | t[j+1] | t[j-10] | x=x[i] | x[:]=x[i]
        u=t[j]; t[0]=5; j+=1; show(u) | A[I,J] | A[I,J]*A[I-1,J] | A[I,J+1] | A[I] | c[j%7]
        c[j%7]-x[:,None] | t[j.astype('u1')] | t[j.astype('u8')] | T[j,j%4] | np.take(x,i)
        np.take(t,j) | t.take(j) | np.take(A,I,axis=0) | np.take(A,I) | x.take(i*2)
        np.extract(m,x) | np.extract(M,A) | x[i]=y | i[i] | A.T[J,I] | A[I.T,J.T] | A[I,3]
        t[(x*2).astype(int)%9] | x[i]+x
    """,
    "casts to integers": """
        x.astype(int) | (x*1e30).astype(int) | (x*1e10).astype('i4') | (f*1e10).astype('i4')
        W.astype(int) | np.floor(x*9).astype('q') | j[:]=x | j[:]=x*1e300 | j[...]=1.5
        j[:]=np.inf
    """,
    "complex sums": """
        z.sum() | (z*x).sum() | z.astype('c8').sum() | z[:300000].reshape(-1,3).sum(1)
        z[:300000].reshape(-1,300).sum(0) | z[:300000].reshape(3,-1).sum(1)
        z[:300000].reshape(-1,100).sum(1) | (z*1e306).sum() | z.mean()
    """,
    "short axes": """
        ((P[:,None]-c)**2).sum(2).argmin(1) | ((P[:,None]-c)**2).sum(2) | (P[:,None]*c).sum(1)
        (P[:,None]*c).sum(0) | (P[:,None]*c).sum() | (P[:,None]*c).max(2)
        u=P[:,None]-c; show((u*u).sum(2),u) | W.argmin(1) | W.argmax(1) | W.min(1) | W.max(1)
        (W*1).min(1,keepdims=True) | np.argmax(W.astype('f4'),axis=1,keepdims=True) | W.sum(1)
        (W*0).sum(1) | (W*np.inf).argmax(1) | A.argmin(1) | A.argmin(0) | T.argmax(1)
        T.argmax(-1) | I.argmin(1) | (T[:,:,None]*T[:,None]).sum(3)
        (T[:300,None]-T[:300]).sum((2,3)) | (P[:400,None]-P[:400]).sum(1)
    """,
    "along an axis": """
        np.sort(x) | np.sort(j) | np.sort(f) | np.sort(x*m) | np.sort(abs(x)*m)
        np.sort(W.ravel()) | np.sort(np.ones(N)) | np.sort(A) | np.sort(A,0) | np.sort(A,axis=None)
        np.sort(A.T) | np.argsort(W) | np.argsort(A,axis=0,kind='stable') | A.argsort()
        np.cumsum(A,1) | A.cumsum(0) | np.cumsum(T,1) | np.cumsum(I,0,dtype='f8')
        np.cumprod(A*1e3,0) | np.median(A,1) | np.median(W,axis=1) | np.median(T,axis=0)
        np.median(A,axis=0,keepdims=True) | np.percentile(A,30,axis=1)
        np.percentile(A,[30,40],axis=1) | np.quantile(T,[.1,.2],1,keepdims=True)
        np.partition(A,5,1) | np.prod(T,1) | T.prod(2) | A.prod(0) | A.sort(0)
        np.argpartition(A,[3,5],axis=0) | np.nancumsum(W,1)
    """,
    "stacks of matrices": """
        np.linalg.inv(T) | np.linalg.det(T) | np.linalg.solve(T,T) | np.linalg.solve(T,t[:4])
        np.linalg.eigh(T) | np.linalg.svd(T) | np.linalg.eig(T) | np.linalg.qr(T)
        np.linalg.cholesky(T) | np.linalg.inv(T*0) | T@T | T@T[0] | T@t[:4] | t[:4]@T | T[0]@T
        np.linalg.slogdet(T) | np.matmul(T,T) | T@T[:,:3] | T[:,None]@T[:3] | np.linalg.pinv(T)
    """,
    "reductions in other layouts": """
        A.T.sum(0) | A.T.sum() | A.T.mean(1) | A.T.std(1) | T.T.sum(1) | T.T.max(2) | W.T.argmin(0)
        T.T.argmax(0) | T.T.sum((0,1),keepdims=True) | (A.T*2).sum(1) | (A.T*2).var() | M.T.all(0)
        z.real.std() | z.imag.sum() | x[::2].mean() | x[::-1].sum() | A[::2].sum() | T[...,0].sum(1)
        A[:,:300:2].sum() | W.ravel()[:-5:2].reshape(-1,5).max(1) | T.swapaxes(0,1).sum(0)
        np.broadcast_to(x,(2,N)).sum() | np.broadcast_to(2.1,N).sum() | T[...,::2].var(1)
    """,
    "NumPy's own programs": """
        np.cov(P.T) | np.cov(P,rowvar=False) | np.corrcoef(x,y) | np.cov(A[:1],ddof=400)
        np.diff(x) | np.diff(A,2,0) | np.diff(m) | np.diff(x,0) is x | np.diff(x,prepend=0)
        np.gradient(A) | np.gradient(x,y) | np.gradient(I,0.5,axis=1,edge_order=2) | np.sinc(x)
        np.average(A,0,returned=True) | np.average(x,weights=y) | np.average(x,weights=y*0)
        np.trapezoid(x,dx=.1) | np.trapezoid(A,A) | np.angle(z,True) | np.triu(A,1) | np.tril(M)
        np.corrcoef(W.T*np.inf) | np.diff(x,axis=2) | np.average(x,weights=np.ma.array(y))
        np.array(x,'f4') | np.array(A.T,ndmin=2,dtype=float) | np.array(x,ndmin=2)
    """,
    "running sums": """
        x.cumsum() | np.cumsum(f) | np.cumsum(x[::2],0) | np.cumsum(abs(x)*1e306) | np.cumsum(j)
        np.cumsum(-0.0*abs(x)) | x.cumsum(dtype='f4') | x.cumsum(1) | A.cumsum() | z.cumsum()
    """,
    "arguments at the edge": """
        np.pad(f,1,constant_values=2**60+2**36+1) | np.pad(f,1,constant_values=1e300)
        np.linspace(0,10**20,N) | np.histogram(x,2,iter((0,1))) | np.histogram(np.sign(x)*1e308)
        R(1).uniform(np.float64(-1e308),np.float64(1e308),N) | np.arange(N,dtype='q')
        np.concatenate([j,j.astype('q')])
    """,
    "counts": """
        np.bincount(j) | np.bincount(j,minlength=20) | np.bincount(j-1) | np.bincount(j,x)
        np.histogram(x) | np.histogram(f,50) | np.histogram(j,4)
        np.histogram(x,bins=np.arange(-3,3)) | np.histogram(A,20,(-1,1)) | np.histogram(W)
        np.histogram(x*0) | np.histogram(x,[0,1,2]) | np.flatnonzero(np.tile(m,2))
        np.nonzero(np.tile(x*m,2)) | np.where(np.tile(m,2)) | M.nonzero() | np.where(M)
    """,
    "one value": """
        np.zeros(N)+x | np.zeros((500,301),'f4') | np.ones((500,301),dtype=bool) | np.ones(N,int)*3
        np.full(N,2) | np.full(N,2.5,'i8') | np.full(N,300,'u1') | np.full((N,),1j)
        np.full(N,np.float32(2)) | np.full(N,np.nan,int) | np.full(N,True) | np.full(N,-0.0)
        np.full(N,2**63) | np.zeros(N,'f2') | np.zeros(N,'i4,f4') | np.zeros(N,order='F')
        np.zeros_like(A) | np.zeros_like(A.T) | np.ones_like(A[::2],int) | np.full_like(j,2.7)
        np.full_like(x,1j) | np.zeros((N,0)) | np.zeros([3,N]) | np.zeros(N,None) | np.zeros(-N)
        np.zeros(float(N)) | np.ones(N,dtype='>f8') | np.zeros_like(A,shape=(3,3))
    """,
    "ranges and grids": """
        np.arange(N) | np.arange(5,N*3,3)*2 | np.arange(N,0,-1) | np.arange(float(N))
        np.arange(N,dtype=float) | np.arange(-5.,N,2) | np.arange(0,N,.5) | np.arange(N,dtype='i4')
        np.arange(N).sum() | np.arange(stop=N) | np.arange(0,N,0) | np.arange(N,5)
        np.arange(0.,-N,-1) | np.arange(3.,N,dtype=int) | np.linspace(0,1,N)
        np.linspace(-3,7.7,N,False) | np.sin(np.linspace(0,np.pi,N)) | np.linspace(0,0,N)
        np.linspace(5,-1,num=N) | np.linspace(0,-1,N) | np.meshgrid(x[:300],y[:200])
        np.meshgrid(x[:30],j[:20],y[:40],indexing='ij') | np.meshgrid(x[:30],j[:20],y[:40])
        np.meshgrid(x[:300],y[:200],sparse=True) | np.meshgrid(x,t[:2])
        np.meshgrid(x[:300],[1]*100)
    """,
    "joins": """
        np.concatenate([x*2,y]) | np.concatenate((x,t)) | np.concatenate([A,A],1)
        np.concatenate([A,A.T]) | np.concatenate([x,j]) | np.concatenate([A,A],axis=None)
        np.stack([x,y+1]) | np.stack((A,A*2),-1) | np.stack([A,A],1) | np.stack([A.T,A.T])
        np.vstack([x,y]) | np.vstack([A,A]) | np.vstack([A,A[0]]) | np.hstack([x,y])
        np.hstack([A,A]) | np.dstack([A,A]) | np.dstack([x,y]) | np.dstack([T,T])
        np.column_stack([x,y]) | np.column_stack([A,A]) | np.column_stack([T,T])
        np.stack([x,y[1:]]) | np.concatenate([x,[1,2]]) | np.concatenate([x,np.ma.array(y)])
        np.pad(A,1) | np.pad(A,((1,2),(0,3)),constant_values=4) | np.pad(j,2,constant_values=1.5)
        np.pad(A,(1,2),'edge') | np.pad(A.T,1) | np.pad(A,-1) | np.pad(m,1)
    """,
    "uniform draws": """
        (r:=R(3)).integers(5,dtype='i4'),r.random(N),r.integers(99,dtype='i4',size=3),r.random()
        (r:=R(3)).random((700,301)),r.uniform(2,5,N),r.uniform(size=(3,N)),r.random(N,dtype='f4')
        R(1).uniform(3,1,N) | np.random.Generator(np.random.PCG64DXSM(2)).random(N)
        np.random.Generator(np.random.Philox(2)).random(N)
    """,
    "SciPy's ufuncs": """
        special.erf(x*2)+1 | special.gamma(x*400) | special.xlogy(x,y) | special.expit(f)*f
        special.erf(z) | special.gammaln(j) | special.jv(2,x) | special.ndtr(x,out=y)
        special.logit(x) | special.beta(x,2)
    """,
}


def arrays():
    rng = R(1)
    signed_zeros = rng.integers(-2, 3, (30_001, 5)) * rng.choice([1.0, -1.0], (30_001, 5))
    shapes = {
        "x": N,
        "y": N,
        "t": 9,
        "c": (7, 3),
        "A": (500, 301),
        "P": (40_001, 3),
        "T": (9001, 4, 4),
    }
    return {name: rng.normal(size=shape) for name, shape in shapes.items()} | {
        "z": rng.normal(size=N) + 1j * rng.normal(size=N),
        "f": rng.normal(size=N).astype("f4"),
        "m": rng.random(N) > 0.4,
        "run": np.sin(np.arange(N) / 900) > 0,
        "M": rng.random((500, 301)) > 0.3,
        "i": rng.integers(-N, N, N),
        "j": rng.integers(0, 9, N),
        "I": rng.integers(0, 500, (300, 200)),
        "J": rng.integers(-301, 301, (300, 200)).astype("i4"),
        "W": np.where(rng.random((30_001, 5)) > 0.95, np.nan, signed_zeros),
    }


def show(*values):
    for value in values:
        if isinstance(value, tuple | list):
            print(type(value).__name__)
            show(*value)
            continue
        x = np.asarray(value)
        bits = np.where(x == x, x, np.nan) if x.dtype.kind in "fc" else x
        strides = [step for step, length in zip(x.strides, x.shape) if length > 1]
        print(
            type(value).__name__,
            x.dtype.char,
            x.shape,
            strides,
            hashlib.md5(bits.tobytes()).hexdigest(),
        )


def run(call, given):
    try:
        code = compile(call, __file__, "eval")
    except SyntaxError:
        code = compile(call, __file__, "exec")
    used = [name for name in given if name in code.co_names]
    space = globals() | {name: given[name].copy() for name in used}
    for _ in range(2):
        try:
            result = eval(code, space)
            show(*[space[name] for name in used] if result is None else [result])
        except Exception as error:
            print(type(error).__name__, error)


if __name__ == "__main__":
    warnings.simplefilter("always")
    warnings.showwarning = lambda text, kind, *_: print(kind.__name__, text)
    given = arrays()
    for lines in CALLS.values():
        for call in " | ".join(map(str.strip, lines.strip().splitlines())).split(" | "):
            print("call", call)
            run(call, given)
